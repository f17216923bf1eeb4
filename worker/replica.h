#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <map>
#include <memory>
#include <stop_token>

#include "common/tensor/auc.h"
#include "data/dataset.h"
#include "data/feeder.h"
#include "kernels/buffer_cache.h"
#include "kernels/device.h"
#include "model/network.h"
#include "proto/wire.pb.h"
#include "worker/embedding_feeder.h"
#include "worker/local_optimizer.h"
#include "worker/replayer.h"

namespace accrual {

// The model on one device, running one assignment at a time. Unless the local optimizer keeps its
// state, nothing carries over to the next, so any replica of the same kind gives the same bits.
class Replica {
 public:
  // The arguments must outlive the replica. It takes device memory only as it needs it. A
  // model with tables needs `row_source`.
  Replica(const v1::Job& job, const v1::Graph& graph, const std::vector<const Dataset*>& datasets,
          Device& device, BufferCache& cache, std::stop_token stop = {},
          std::function<void()> on_minibatch = {}, RowSource row_source = {});

  // Fails if one operation of training exceeds the cache's budget, and names a batch that fits.
  absl::Status CheckFits();

  // Names the rows of the next pass, and starts on their data. It needs no weights yet.
  absl::Status Prepare(const Dataset& dataset, const Selection& selection);

  // The local pass. Writes the assignment's share of its contribution to `leaf`. What `overlap`
  // is told of the gradient is about `leaf`, and comes only in a pass of one minibatch.
  absl::StatusOr<PassTotals> Train(const v1::Assignment& assignment, Buffer& weights, Buffer& leaf,
                                   const Network::Overlap& overlap = {});

  // After Train: the assignment's share of the gradients of the tables' rows.
  absl::StatusOr<RowSet> RowGradients();

  // For a model of two classes, it also appends each row to `ranked`, unless that is null.
  absl::StatusOr<PassTotals> Validate(Buffer& weights, std::vector<Ranked>* ranked = nullptr);

  // Hands each minibatch's outputs to `consume`.
  absl::Status Predict(Buffer& weights, const std::function<void(std::span<const float>)>& consume);

  // Spent on the data since Prepare began.
  double data_seconds() const { return data_seconds_; }
  // What the pass's total loss is divided by: its rows, or the sum of their class weights.
  double weight() const { return weight_; }

 private:
  // Of the local pass that is running. A recorded step may keep none of this.
  struct Pass {
    const Network::Overlap* overlap = nullptr;
    Buffer* leaf = nullptr;
    float share = 0;
    float weighted_share = 0;
    size_t scaled_from = 0;
  };

  // What follows a minibatch's backward pass.
  struct Sequel {
    Use sum;  // Where the gradient is added, or copied if it is the first; null if nowhere.
    bool steps = false;
  };

  absl::StatusOr<size_t> BytesNeeded(int64_t batch);
  absl::StatusOr<Network::Step> NextStep(Buffer& weights);
  absl::Status SetArguments(const v1::Assignment& assignment, int minibatch);
  absl::Status TrainStep(const Network::Step& step, const Sequel& sequel);
  absl::Status ReplayTrainStep(const Network::Step& step, const Sequel& sequel);
  Network::Overlap OverlapOfFirstStep(bool writes_leaf);
  absl::Status ScaleLeaf(size_t begin);
  absl::Status Accumulate(const Use& sum);
  absl::Status WriteDelta(Buffer& start, Buffer& delta);
  absl::Status Rank(size_t first_row, int64_t rows, std::vector<Ranked>& ranked);
  absl::Status ResetTotals();
  absl::StatusOr<PassTotals> ReadTotals();

  const v1::Job& job_;
  const v1::Graph& graph_;
  const Dataset& like_;
  const int64_t max_batch_;
  const bool sparse_;
  const bool two_classes_;
  const size_t size_;
  const size_t statistics_;
  Device& device_;
  BufferCache& cache_;
  std::stop_token stop_;
  const std::function<void()> on_minibatch_;
  const RowSource row_source_;
  Network network_;
  // After the network, one of whose buffers they may fill.
  std::map<const Dataset*, std::unique_ptr<Feeder>> feeders_;
  Feeder* feeder_ = nullptr;  // The one that was prepared.
  LocalOptimizer optimizer_;
  Buffer arguments_;
  Buffer totals_;
  Buffer gradient_;
  Replayer replayer_;
  Pass pass_;
  double data_seconds_ = 0;
  std::vector<float> classes_;  // Of the pass's rows, if there are two or they have weights.
  double weight_ = 0;
};

}  // namespace accrual
