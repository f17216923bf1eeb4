#include "agent/lease_sum.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <set>

#include "kernels/cpu/vector_math.h"

namespace accrual {
namespace {

constexpr int64_t kPieceElements = 1 << 18;

LeaseSum::Ranges Complement(const LeaseSum::Ranges& ranges, int64_t size) {
  LeaseSum::Ranges rest = {{0, size}};
  for (const auto& [begin, end] : ranges) {
    rest.back().second = begin;
    rest.emplace_back(end, size);
  }
  return rest;
}

// Under a loss scale it only means that the scale is too large.
void MarkNonFiniteGradient(const v1::Lease& lease, v1::Trailer& trailer) {
  if (lease.loss_scale() > 0) {
    trailer.set_overflow(true);
  } else {
    trailer.set_non_finite(true);
  }
}

}  // namespace

LeaseSum::LeaseSum(v1::Lease lease, const Ranges& trained)
    : lease_(std::move(lease)),
      trained_(trained),
      trailers_(std::max(lease_.assignments_size(), 1)),
      missing_(parts()),
      sum_(parts()) {}

std::optional<LeaseResult> LeaseSum::Add(int index, v1::ToAgent::Answer answer, Gradient gradient,
                                         bool announced, ThreadPool& threads) {
  v1::Trailer& trailer = *answer.mutable_trailer();
  const bool trains = static_cast<bool>(gradient.dense);
  // The server multiplies what has left already, and so all of it.
  const auto finite = [&](int64_t begin, int64_t count) {
    return AllFinite(gradient.dense.data() + begin, count);
  };
  const bool stands = announced && !answer.buckets_changed() &&
                      ForEachPiece({{0, gradient.dense.size()}}, threads, finite);
  if (trains && !stands) Scale(trailer, gradient.dense, threads);
  CheckRows(trailer, gradient.rows);

  const std::lock_guard lock(mutex_);
  if (trains) {
    sum_.Add(index, 1, std::move(gradient), [&](Gradient& left, const Gradient& right) {
      const auto add = [&](int64_t begin, int64_t count) {
        float* sum = left.dense.data() + begin;
        return AddFloats(sum, 1, right.dense.data() + begin, sum, count);
      };
      if (!ForEachPiece({{0, left.dense.size()}}, threads, add)) trailer.set_non_finite(true);
      AddRows(left.rows, right.rows);
    });
  }
  trailers_[index] = std::move(trailer);
  if (--missing_ > 0) return std::nullopt;
  Gradient sum = trains ? sum_.TakeSum() : Gradient{};
  return LeaseResult{Merged(), std::move(sum.dense), std::move(*answer.mutable_outputs()),
                     announced && !stands, std::move(sum.rows)};
}

void LeaseSum::CheckRows(v1::Trailer& trailer, RowSet& rows) const {
  const auto finite = [](const auto& entry) {
    return AllFinite(entry.second.values.data(), entry.second.values.size());
  };
  if (std::ranges::all_of(rows, finite)) return;
  rows.clear();
  MarkNonFiniteGradient(lease_, trailer);
}

void LeaseSum::Scale(v1::Trailer& trailer, const HostBuffer& gradient, ThreadPool& threads) const {
  float* values = gradient.data();
  const float factor = trailer.factor();
  trailer.clear_factor();
  const bool finite = ForEachPiece(trained_, threads, [&](int64_t begin, int64_t count) {
    return factor == 1 ? AllFinite(values + begin, count)
                       : ScaleFloats(factor, values + begin, values + begin, count);
  });
  if (!finite) MarkNonFiniteGradient(lease_, trailer);
  if (!finite && trailer.overflow()) {
    for (const auto& [begin, end] : trained_) std::fill(values + begin, values + end, 0);
  }
  const bool rest_finite =
      ForEachPiece(Complement(trained_, std::ssize(gradient.span())), threads,
                   [&](int64_t begin, int64_t count) { return AllFinite(values + begin, count); });
  if (!rest_finite) trailer.set_non_finite(true);
}

// `work` takes a piece's begin and count. Returns whether all calls returned true.
bool LeaseSum::ForEachPiece(const Ranges& ranges, ThreadPool& threads,
                            absl::FunctionRef<bool(int64_t, int64_t)> work) {
  Ranges pieces;
  for (const auto& [begin, end] : ranges) {
    for (int64_t i = begin; i < end; i += kPieceElements) {
      pieces.emplace_back(i, std::min(kPieceElements, end - i));
    }
  }
  std::atomic<bool> all = true;
  threads.Run(pieces.size(), [&](size_t index) {
    if (!work(pieces[index].first, pieces[index].second)) all = false;
  });
  return all;
}

v1::Trailer LeaseSum::Merged() const {
  v1::Trailer whole = trailers_.front();
  whole.set_lease(lease_.id());
  std::set<int> unused(whole.unused().begin(), whole.unused().end());
  std::set<int> written(whole.written().begin(), whole.written().end());
  for (const v1::Trailer& part : std::span(trailers_).subspan(1)) {
    whole.set_loss(whole.loss() + part.loss());
    whole.set_rows(whole.rows() + part.rows());
    whole.set_non_finite(whole.non_finite() || part.non_finite());
    whole.set_overflow(whole.overflow() || part.overflow());
    whole.set_stop(whole.stop() || part.stop());
    whole.mutable_timings()->MergeFrom(part.timings());
    whole.mutable_weights()->MergeFrom(part.weights());
    whole.mutable_cursors()->MergeFrom(part.cursors());
    for (const auto& [name, metric] : part.metrics()) {
      v1::Metric& sum = (*whole.mutable_metrics())[name];
      sum.set_sum(sum.sum() + metric.sum());
      sum.set_examples(sum.examples() + metric.examples());
      sum.set_weight(sum.weight() + metric.weight());
    }
    const std::set<int> also_unused(part.unused().begin(), part.unused().end());
    std::erase_if(unused, [&](int index) { return !also_unused.contains(index); });
    written.insert(part.written().begin(), part.written().end());
  }
  whole.mutable_unused()->Assign(unused.begin(), unused.end());
  whole.mutable_written()->Assign(written.begin(), written.end());
  return whole;
}

}  // namespace accrual
