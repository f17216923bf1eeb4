// Which workers and followers may join. Later workers are compared with the data and platform of
// the run's first one.
#pragma once

#include <absl/status/status.h>

#include "proto/checkpoint.pb.h"
#include "proto/wire.pb.h"

namespace accrual {

// For a worker that has worked on another run.
absl::Status LostState();

// Whether it is the kind of worker that the job needs.
absl::Status CheckKind(const v1::Job& job, const v1::Hello& hello);
absl::Status CheckScript(const v1::Job& job, const v1::ScriptJob& script);
absl::Status CheckReady(const v1::Job& job, const v1::Ready& ready);
absl::Status CheckOffer(const v1::Job& job, int shards, const v1::Report::Offer& offer);

// Adds the worker's platforms to the record, unless it is refused.
absl::Status Admit(const v1::Job& job, const v1::Ready& ready, v1::Record& record);

}  // namespace accrual
