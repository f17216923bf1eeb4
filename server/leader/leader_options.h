#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <optional>
#include <utility>

#include "server/checkpoint/file.h"
#include "server/leader/hang_watch.h"
#include "server/output/run_writer.h"

namespace accrual {

struct LeaderOptions {
  int shards = 1;
  int min_workers = 1;  // For a job's first round; later any number will do.
  double lease_seconds = 10;
  double hang_timeout = HangWatch::kDefaultTimeout;
  // How long it waits for a missing follower, and with no worker.
  double follower_timeout = 600;
  std::optional<double> worker_timeout = {};

  // What a new run starts from, as MakeFirstCheckpoint takes it. Without one, the folder's run is
  // resumed. Without buffers, the weights come from the first worker or `make_model`.
  std::optional<Checkpoint> start_from = {};
  Bytes start_constants = {};  // Those of its graph.
  uint64_t new_run = 1;        // Its id; not 0.
  bool overwrite = false;      // It may replace a run that the followers hold.
  // The folder's run has finished, and the leader only tells that to peers that connect.
  bool finished = false;

  // For a new run of a job that FollowsColumns, once the first worker has read them: the graph, and
  // what to start from.
  std::function<absl::StatusOr<std::pair<v1::Graph, Checkpoint>>(const v1::Preprocessing&)>
      make_model = {};

  // Called once the run is on disk, and work is handed out.
  std::function<void()> on_started = {};
  // Called once after that, when there is a worker to hand it to.
  std::function<void()> on_working = {};
  RunWriter::Watchers watchers = {};
};

}  // namespace accrual
