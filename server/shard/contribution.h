#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "common/tensor/rows.h"
#include "proto/shard.pb.h"

namespace accrual {

// A shard's part of the sum of the shares of the slots [first, first + count) in a round.
struct Contribution {
  int64_t round = 0;
  int first = 0;
  int count = 1;
  int64_t version = 0;  // Of the weights that it was computed from.
  HostBuffer values;    // The aggregator may overwrite them.
  // The parameters that none of these slots used, by index. As in PyTorch, an update skips them.
  std::set<int> unused = {};
  // The frozen parameters that any of them wrote to, which then move as running statistics do.
  std::set<int> written = {};
  // By slot: the terms that its loss is a mean of. Empty if those are its rows.
  std::vector<double> weights = {};
  // The last steps up the sum tree, which are still to be added to `values`, in turn.
  std::vector<HostBuffer> addends = {};
  // These four are as in Trailer.
  std::vector<v1::Rates> rates = {};
  bool overflow = false;
  std::vector<v1::Cursor> cursors = {};
  int64_t rows = 0;
  RowSet tables = {};  // The gradients of the shard's rows.

  // Returns the block at `begin` with its addends. Unless there are none, it writes that to `sum`.
  const float* SumBlock(size_t begin, size_t size, float* sum) const;
};

Contribution ContributionOf(const v1::Order::Settle& settle, HostBuffer values, RowSet tables);
// All but its values and rows.
v1::Order::Settle Describe(const Contribution& contribution);

// Of all in a shard's part that can reach the model: not of the padding between tensors, of frozen
// ones, or of what tells a zero from another zero or a denormal.
uint64_t HashContribution(const v1::Graph& graph, const v1::Shard& range, const HostBuffer& values,
                          const RowSet& tables);

}  // namespace accrual
