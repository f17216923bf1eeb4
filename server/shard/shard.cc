#include "server/shard/shard.h"

#include <algorithm>
#include <atomic>
#include <span>

#include "common/tensor/chunks.h"
#include "common/tensor/graph.h"
#include "kernels/cpu/vector_math.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

constexpr size_t kSquaresInReport = size_t{1} << 18;  // 2 MiB.

}  // namespace

Shard::Shard(v1::Order::Start start, v1::Shard range, std::vector<HostBuffer> buffers,
             Context context)
    : start_(std::move(start)),
      range_(std::move(range)),
      context_(std::move(context)),
      plan_(start_.job(), start_.rows()),
      threads_(ThreadsFor(range_)),
      aggregator_(plan_, start_.graph().parameters_size(), threads_),
      parameters_(plan_, start_.graph(), range_, start_.position(), std::move(buffers), threads_) {}

void Shard::StagePart(const event::Partial& partial) {
  // Slot 0 takes part in every round.
  if (partial.slots.round() != position().rounds(0) || update_due() ||
      partial.values.size() != parameters_.current().weights.size() ||
      !context_.workers.IdOf(partial.stream.get())) {
    return;
  }
  aggregator_.AddEarly(partial.slots, partial.values, partial.begin);
}

absl::Status Shard::Stage(WorkerId worker, event::Received& received) {
  const int64_t lease = received.message.trailer().lease();
  HostBuffer part = std::exchange(received.contribution, {});
  // A worker can begin a push while its stream still takes a whole model's initial weights.
  if (part.size() != SizeOf(range_)) return Violation("its contribution has the wrong size");
  bool finite = received.known_finite || AllFinite(part.data(), part.size());
  if (const v1::Trailer& trailer = received.message.trailer(); trailer.has_factor()) {
    finite &= ScaleTrained(trailer.factor(), part);
  }
  if (!staged_.try_emplace({worker, lease}, std::move(part)).second)
    return Violation("it answered a lease twice");
  v1::Report report;
  report.mutable_staged()->set_worker(worker);
  report.mutable_staged()->set_lease(lease);
  report.mutable_staged()->set_non_finite(!finite);
  context_.report(std::move(report));
  return absl::OkStatus();
}

// Returns whether the result is finite.
bool Shard::ScaleTrained(float factor, const HostBuffer& part) {
  std::atomic<bool> finite = true;
  for (const auto& [first, last] : TrainedRanges(start_.graph())) {
    const size_t begin = std::clamp(first, range_.begin(), range_.end()) - range_.begin();
    const size_t end = std::clamp(last, range_.begin(), range_.end()) - range_.begin();
    threads_.Run((end - begin + kPieceElements - 1) / kPieceElements, [&](size_t index) {
      const size_t from = begin + index * kPieceElements;
      float* values = part.data() + from;
      if (!ScaleFloats(factor, values, values, std::min(kPieceElements, end - from)))
        finite = false;
    });
  }
  return finite;
}

absl::Status Shard::Execute(const v1::Order& order) {
  if (diverged_) return absl::OkStatus();
  switch (order.kind_case()) {
    case v1::Order::kServe:
      if (order.serve().version() != parameters_.served().version) return OrderDoesNotFit();
      Serve(order.serve());
      break;
    case v1::Order::kSettle:
      return Settle(order.settle());
    case v1::Order::kNorm:
      if (!update_due()) return OrderDoesNotFit();
      Update(order.norm());
      break;
    case v1::Order::kPin:
      parameters_.Pin(order.pin());
      break;
    case v1::Order::kGather:
      if (order.gather() != parameters_.served().version) return OrderDoesNotFit();
      Report(parameters_.served().weights);
      break;
    case v1::Order::kGatherBuffer: {
      const std::vector<HostBuffer> buffers = parameters_.Buffers();
      if (static_cast<size_t>(order.gather_buffer()) >= buffers.size()) return OrderDoesNotFit();
      Report(buffers[order.gather_buffer()]);
      break;
    }
    case v1::Order::kSave:
      if (order.save() != position().version()) return OrderDoesNotFit();
      Save();
      break;
    case v1::Order::kPrune:
      context_.store.Prune(order.prune());
      break;
    case v1::Order::kForget:
      std::erase_if(staged_,
                    [&](const auto& entry) { return entry.first.first == order.forget(); });
      aggregator_.RestartEarlySum();
      break;
    default:
      return OrderDoesNotFit();
  }
  return absl::OkStatus();
}

void Shard::Report(const HostBuffer& buffer) const {
  ForEachChunk(buffer, [&](v1::Chunk chunk) {
    v1::Report report;
    *report.mutable_weights() = std::move(chunk);
    context_.report(std::move(report));
  });
}

void Shard::Serve(const v1::Order::Serve& serve) {
  WorkerTable::Peer* peer = context_.workers.Find(serve.worker());
  if (peer == nullptr) return;
  const Codec codec =
      serve.uncompressed() ? Codec() : PullCodec(start_.job().training(), serve.whole());
  peer->stream->Send(std::exchange(peer->leases, {}),
                     {parameters_.served().weights, codec.On(range_)});
}

absl::Status Shard::Settle(const v1::Order::Settle& settle) {
  auto staged = staged_.extract({settle.worker(), settle.lease()});
  if (!staged || update_due()) return OrderDoesNotFit();
  if (!settle.add()) {
    aggregator_.RestartEarlySum();
    return absl::OkStatus();
  }
  aggregator_.Add({.round = settle.round(),
                   .first = settle.first(),
                   .count = settle.count(),
                   .version = settle.version(),
                   .values = std::move(staged.mapped()),
                   .unused = {settle.unused().begin(), settle.unused().end()},
                   .written = {settle.written().begin(), settle.written().end()},
                   .weights = {settle.weights().begin(), settle.weights().end()},
                   .rates = {settle.rates().begin(), settle.rates().end()},
                   .overflow = settle.overflow(),
                   .cursors = {settle.cursors().begin(), settle.cursors().end()},
                   .rows = settle.rows()});
  Update(std::nullopt);
  return absl::OkStatus();
}

// Runs the due updates, up to one that needs a norm other than `norm`.
void Shard::Update(std::optional<double> norm) {
  v1::Report report;
  std::deque<Contribution>& due = aggregator_.due();
  while (!due.empty() && (norm || !parameters_.clips())) {
    const absl::Status status =
        parameters_.Update(due.front(), std::exchange(norm, std::nullopt).value_or(0));
    due.pop_front();
    if (status.ok()) continue;
    diverged_ = true;
    report.set_diverged(status.message());
    return context_.report(std::move(report));
  }
  if (due.empty()) return;
  const std::vector<double> squares = parameters_.Squares(due.front());
  for (size_t i = 0; i < squares.size(); i += kSquaresInReport) {
    const auto part = std::span(squares).subspan(i, std::min(kSquaresInReport, squares.size() - i));
    report.mutable_squares()->mutable_sums()->Assign(part.begin(), part.end());
    context_.report(report);
  }
}

void Shard::Save() const {
  Checkpoint checkpoint{context_.manifest ? context_.manifest() : v1::Manifest(),
                        parameters_.CopyBuffers()};
  checkpoint.manifest.set_run(start_.run());
  checkpoint.manifest.set_incarnation(start_.incarnation());
  *checkpoint.manifest.mutable_shard() = range_;
  *checkpoint.manifest.mutable_position() = position();
  context_.store.Save(std::move(checkpoint));
}

}  // namespace accrual
