#pragma once

#include "common/base/disk.h"
#include "proto/job.pb.h"
#include "server/peer_stream.h"

namespace accrual {

// Sends a finished external job's model to a worker, whose program goes on with it, and ends the
// stream.
void SendFinalModel(const Disk& disk, const v1::Job& job, bool has_constants, PeerStream& stream);

}  // namespace accrual
