#pragma once

#include <functional>
#include <vector>

#include "common/tensor/rows.h"
#include "data/feeder.h"

namespace accrual {

// Gives lists of ids their values.
using RowSource = std::function<absl::Status(RowSet&)>;

// Computes an embedding layer on the host, where the rows arrive: its minibatches' features are
// that layer's output. A GPU then gets one upload, and gives one download.
class EmbeddingFeeder : public Feeder {
 public:
  // The references must outlive it. The features go to `output`.
  EmbeddingFeeder(const Dataset& dataset, int64_t batch_size, const v1::Graph& graph,
                  const RowSource& source, Buffer& output, Device& device, BufferCache& cache);
  ~EmbeddingFeeder() override;

  absl::Status Start(const Selection& selection) override;
  absl::StatusOr<Batch> Next() override;

  // The rows' gradients times `factor`, from the gradient of the latest minibatch's features.
  RowSet Collect(const float* gradient, float factor) const;

 private:
  const v1::Graph& graph_;
  const RowSource& source_;
  const size_t dim_;
  const size_t width_;  // Of the features.
  Buffer& features_;
  const HostBuffer host_features_;
  const HostBuffer host_targets_;
  Buffer targets_;
  uint64_t seed_ = 0;
  std::vector<int64_t> keys_;
  std::vector<float> numbers_;
  Examples::Scratch scratch_;
  std::vector<Lookup> lookups_;  // By table.
};

// Serves rows that are in memory. A key that has none reads as zeros. Both must outlive the result.
RowSource SourceOf(const v1::Graph& graph, const RowSet& tables);

}  // namespace accrual
