#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <deque>
#include <functional>
#include <stop_token>

#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "kernels/optimizer.h"
#include "proto/wire.pb.h"
#include "worker/data/dataset.h"
#include "worker/data/feeder.h"
#include "worker/model/network.h"

namespace accrual {

// The model on one device, running one assignment at a time. Nothing carries over from one
// assignment to the next, so any replica of the same kind gives the same bits.
class Replica {
 public:
  // Takes minibatches of at most `max_batch` rows, with `like`'s columns.
  Replica(const v1::Job& job, const v1::Graph& graph, const Dataset& like, int64_t max_batch,
          Device& device, BufferCache& cache, std::stop_token stop = {});

  // Names the rows of the next pass, and starts on their data. It needs no weights yet.
  absl::Status Prepare(const Dataset& dataset, Rows rows) { return feeder_.Start(dataset, rows); }

  // The local pass. Writes the assignment's share of its contribution to `leaf`.
  absl::StatusOr<PassTotals> Train(const v1::Assignment& assignment, Buffer& weights, Buffer& leaf);

  absl::StatusOr<PassTotals> Validate(Buffer& weights);

  // Hands each minibatch's outputs to `consume`.
  absl::Status Predict(Buffer& weights, const std::function<void(std::span<const float>)>& consume);

 private:
  absl::StatusOr<Network::Step> NextStep(Buffer& weights);
  absl::Status ResetForTraining();
  absl::Status SetArguments(const v1::Assignment& assignment, int minibatch);
  absl::Status Accumulate(bool first, Buffer& sum);
  absl::Status StepLocally(Buffer& weights);
  absl::Status WriteDelta(Buffer& start, Buffer& delta);
  absl::Status TakeShare(float share, Buffer& leaf);
  absl::Status Fill(Buffer& buffer, float value);
  absl::StatusOr<PassTotals> ReadTotals();

  const v1::Job& job_;
  const bool push_delta_;
  const size_t size_;
  const size_t output_count_;
  const std::vector<Segment> segments_;
  Device& device_;
  BufferCache& cache_;
  std::stop_token stop_;
  Feeder feeder_;
  Network network_;
  Buffer arguments_;
  Buffer totals_;
  Buffer gradient_;
  Buffer local_weights_;
  std::deque<Buffer> state_;  // By StateKind; of no bytes where the optimizer keeps none.
};

}  // namespace accrual
