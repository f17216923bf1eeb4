#include "server/shard/shard.h"

#include <algorithm>
#include <atomic>
#include <span>

#include "common/base/status.h"
#include "common/net/row_messages.h"
#include "common/tensor/chunks.h"
#include "common/tensor/graph.h"
#include "kernels/cpu/vector_math.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

constexpr size_t kSquaresInReport = size_t{1} << 18;  // 2 MiB.
// Of one worker. They would bring it 8 GiB of rows.
constexpr int kMaxWaitingPulls = 4096;

}  // namespace

Shard::State::State(const v1::Order::Start& start, const v1::Shard& range, size_t table_memory)
    : tables(std::make_unique<TableStore>(
          start.job(), start.graph(),
          TableStore::Options{Buckets().Part(range.index(), range.count()),
                              start.position().version(), table_memory})) {}

absl::Status Shard::State::Load(Checkpoint checkpoint) {
  buffers = std::move(checkpoint.buffers);
  // Adopted rows are loaded by the round of their own checkpoint, so no delta can follow them.
  if (checkpoint.rows.empty() || checkpoint.rows.front().header.adopted == 0)
    row_files = checkpoint.manifest.row_files();
  for (const RowBlock& block : checkpoint.rows) RETURN_IF_ERROR(tables->Load(block));
  return absl::OkStatus();
}

Shard::Shard(v1::Order::Start start, v1::Shard range, State state, Context context)
    : start_(std::move(start)),
      range_(std::move(range)),
      context_(std::move(context)),
      plan_(start_.job(), start_.rows()),
      threads_(ThreadsFor(range_)),
      aggregator_(plan_, start_.graph().parameters_size(), threads_),
      parameters_(plan_, start_.graph(), range_, start_.position(), std::move(state.buffers),
                  threads_),
      tables_(std::move(state.tables)),
      saver_(*tables_, context_.store.runtime(), std::move(state.row_files)) {
  saver_.on_written = [this] { AnswerPulls(); };
}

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
  ASSIGN_OR_RETURN(const bool rows_finite, tables_->Check(received.rows));
  finite &= rows_finite;
  if (!staged_.try_emplace({worker, lease}, std::move(part), std::move(received.rows)).second)
    return Violation("it answered a lease twice");
  v1::Report report;
  report.mutable_staged()->set_worker(worker);
  report.mutable_staged()->set_lease(lease);
  report.mutable_staged()->set_non_finite(!finite);
  context_.report(std::move(report));
  return absl::OkStatus();
}

absl::Status Shard::Pull(WorkerId worker, v1::Pull pull) {
  RETURN_IF_ERROR(tables_->Check(pull));
  if (std::ranges::count(pulls_, worker, [](const auto& entry) { return entry.first; }) >=
      kMaxWaitingPulls) {
    return Violation("too many of its pulls are waiting");
  }
  pulls_.emplace_back(worker, std::move(pull));
  AnswerPulls();
  return absl::OkStatus();
}

// A pull can overtake the leader's order for its version. One for an older version gets the current
// rows: under ASP they are only fresher, and under BSP another worker has answered that lease, so
// the result is discarded.
void Shard::AnswerPulls() {
  if (diverged_ || saver_.behind()) return;
  std::erase_if(pulls_, [&](const auto& entry) {
    const auto& [worker, pull] = entry;
    const WorkerTable::Peer* peer = context_.workers.Find(worker);
    if (peer == nullptr) return true;
    if (pull.version() % kUncompressed > position().version()) return false;
    v1::ServerMessage message;
    message.mutable_pulled()->set_id(pull.id());
    const HostBuffer values = tables_->Read(pull);
    if (std::optional<v1::Loan> loan = peer->stream->Lend(values)) {
      *message.mutable_pulled()->mutable_loan() = *std::move(loan);
    } else {
      message.mutable_pulled()->set_values(CordOf(values));
    }
    peer->stream->Send(std::move(message), {});
    return true;
  });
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
      tables_->Pin(order.pin());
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
      context_.store.Prune(order.prune(), saver_.files());
      break;
    case v1::Order::kCountRows: {
      v1::Report report;
      *report.mutable_table_stats() = tables_->Stats(/*exact=*/order.count_rows());
      context_.report(std::move(report));
      break;
    }
    case v1::Order::kReadRows:
      return ReportRows(order.read_rows());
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

absl::Status Shard::ReportRows(const v1::Order::ReadRows& wanted) const {
  if (wanted.table() < 0 || wanted.table() >= start_.graph().tables_size())
    return OrderDoesNotFit();
  v1::Report report;
  for (const RowBlock& block : tables_->Copy(wanted)) {
    report.set_row_block(ToCord(block));
    context_.report(report);
  }
  report.set_row_block(absl::Cord());
  context_.report(std::move(report));
  return absl::OkStatus();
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
                   .values = std::move(staged.mapped().first),
                   .unused = {settle.unused().begin(), settle.unused().end()},
                   .written = {settle.written().begin(), settle.written().end()},
                   .weights = {settle.weights().begin(), settle.weights().end()},
                   .rates = {settle.rates().begin(), settle.rates().end()},
                   .overflow = settle.overflow(),
                   .cursors = {settle.cursors().begin(), settle.cursors().end()},
                   .rows = settle.rows(),
                   .tables = std::move(staged.mapped().second)});
  Update(std::nullopt);
  return absl::OkStatus();
}

// Runs the due updates, up to one that needs a norm other than `norm`.
void Shard::Update(std::optional<double> norm) {
  v1::Report report;
  std::deque<Contribution>& due = aggregator_.due();
  while (!due.empty() && (norm || !parameters_.clips())) {
    const absl::Status status = Apply(due.front(), std::exchange(norm, std::nullopt).value_or(0));
    due.pop_front();
    if (status.ok()) continue;
    diverged_ = true;
    report.set_diverged(status.message());
    return context_.report(std::move(report));
  }
  AnswerPulls();
  if (!due.empty()) ReportSquares(due.front());
}

absl::Status Shard::Apply(Contribution& gradient, double norm) {
  if (gradient.overflow || std::ranges::max(gradient.weights) == 0) gradient.tables.clear();
  const std::vector<RowStep> steps = parameters_.RowSteps(gradient, norm);
  RETURN_IF_ERROR(parameters_.Update(gradient, norm));
  if (tables_->empty()) return absl::OkStatus();
  RETURN_IF_ERROR(tables_->Update(gradient.tables, steps));
  saver_.OnUpdate();
  if (const absl::Status room = tables_->CheckMemory(); !room.ok() && !std::exchange(full_, true)) {
    v1::Report report;
    report.set_tables_full(room.message());
    context_.report(std::move(report));
  }
  return absl::OkStatus();
}

void Shard::ReportSquares(const Contribution& gradient) {
  v1::Report report;
  std::vector<double> squares = parameters_.Squares(gradient);
  std::ranges::copy(tables_->Squares(gradient.tables), std::back_inserter(squares));
  for (size_t i = 0; i < squares.size(); i += kSquaresInReport) {
    const auto part = std::span(squares).subspan(i, std::min(kSquaresInReport, squares.size() - i));
    report.mutable_squares()->mutable_sums()->Assign(part.begin(), part.end());
    context_.report(report);
  }
}

void Shard::Save() {
  Checkpoint checkpoint{context_.manifest ? context_.manifest() : v1::Manifest(),
                        parameters_.CopyBuffers()};
  checkpoint.manifest.set_run(start_.run());
  checkpoint.manifest.set_incarnation(start_.incarnation());
  *checkpoint.manifest.mutable_shard() = range_;
  *checkpoint.manifest.mutable_position() = position();
  const CheckpointName name = CheckpointName::Of(checkpoint.manifest);
  saver_.Save(name,
              [this, name, checkpoint = std::move(checkpoint)](const absl::Status& rows) mutable {
                *checkpoint.manifest.mutable_row_files() = saver_.files();
                if (rows.ok()) return context_.store.Save(std::move(checkpoint));
                context_.store.runtime().background(
                    [saved = event::Saved{name.file(), rows}] { return saved; });
              });
}

}  // namespace accrual
