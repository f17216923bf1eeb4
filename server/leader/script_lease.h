// What a script's leases and trailers have beyond those of a native worker.
#pragma once

#include <absl/status/status.h>

#include "proto/checkpoint.pb.h"
#include "server/schedule/plan.h"
#include "server/schedule/scheduler.h"

namespace accrual {

// `step` counts the rounds that were trained before the lease's.
void DescribeToScript(const Plan& plan, const v1::Position& position, const v1::Record& record,
                      int64_t step, v1::Lease& lease);

// An error is the worker's fault.
absl::Status CheckScriptTrailer(const Plan& plan, const Grant& grant, const v1::Trailer& trailer);

}  // namespace accrual
