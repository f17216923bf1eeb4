#include "server/schedule/shard_layout.h"

#include <algorithm>
#include <cmath>

#include "common/tensor/graph.h"
#include "common/tensor/safetensors.h"
#include "common/tensor/shape.h"
#include "kernels/cpu/vector_math.h"

namespace accrual {
namespace {

size_t NearestCut(const std::vector<Segment>& segments, size_t wanted) {
  const Segment& segment =
      *std::prev(std::ranges::upper_bound(segments, wanted, {}, &Segment::begin));
  const size_t stride = segment.rows > 0 ? segment.end - segment.begin : kBlockElements;
  const size_t below = segment.begin + (wanted - segment.begin) / stride * stride;
  const size_t above = std::min(below + stride, segment.end);
  return wanted - below < above - wanted ? below : above;
}

}  // namespace

std::vector<v1::Shard> CutShards(const v1::Optimizer& optimizer, const v1::Graph& graph,
                                 int count) {
  const std::vector<Segment> segments = MakeSegments(optimizer, graph);
  const int64_t statistics = StatisticsCount(graph);
  std::vector<v1::Shard> shards(count);
  for (int i = 0; i < count; ++i) {
    shards[i].set_index(i);
    shards[i].set_count(count);
    shards[i].set_begin(i == 0 ? 0 : shards[i - 1].end());
    shards[i].set_end(static_cast<int64_t>(NearestCut(segments, graph.size() * (i + 1) / count)));
    shards[i].set_statistics(std::clamp(statistics, shards[i].begin(), shards[i].end()) -
                             shards[i].begin());
  }
  return shards;
}

std::vector<Segment> SegmentsOf(const v1::Optimizer& optimizer, const v1::Graph& graph,
                                const v1::Shard& shard) {
  const auto within = [&](size_t element) {
    return std::clamp<size_t>(element, shard.begin(), shard.end()) - shard.begin();
  };
  std::vector<Segment> segments = MakeSegments(optimizer, graph);
  for (Segment& segment : segments) {
    segment.begin = within(segment.begin);
    segment.end = within(segment.end);
  }
  std::erase_if(segments, [](const Segment& segment) { return segment.begin == segment.end; });
  return segments;
}

size_t BlockCount(const std::vector<Segment>& segments) {
  size_t count = 0;
  for (const Segment& segment : segments) {
    count += (segment.end - segment.begin + kBlockElements - 1) / kBlockElements;
  }
  return count;
}

double StoredCount(const v1::Parameter& tensor) {
  const auto count = static_cast<double>(ElementCount(tensor.shape()));
  return tensor.kind() == v1::Parameter::WORDS ? std::ceil(count * BytesOfType(tensor.dtype()) / 2)
                                               : count;
}

}  // namespace accrual
