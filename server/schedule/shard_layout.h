// Which server holds which part of the flat buffer.
#pragma once

#include <vector>

#include "kernels/optimizer.h"
#include "proto/buffer.pb.h"

namespace accrual {

inline constexpr int kMaxShards = 256;

// As evenly as the optimizer allows: never inside a matrix that Muon updates, and otherwise a whole
// number of blocks from a segment's start. So the blocks are the same for any count.
std::vector<v1::Shard> CutShards(const v1::Optimizer& optimizer, const v1::Graph& graph, int count);

// The optimizer's segments within the shard, counted from its first element.
std::vector<Segment> SegmentsOf(const v1::Optimizer& optimizer, const v1::Graph& graph,
                                const v1::Shard& shard);

size_t BlockCount(const std::vector<Segment>& segments);

inline size_t SizeOf(const v1::Shard& shard) { return shard.end() - shard.begin(); }

// The elements that it takes of a flat buffer. In floating point, which no shape overflows.
double StoredCount(const v1::Parameter& tensor);

}  // namespace accrual
