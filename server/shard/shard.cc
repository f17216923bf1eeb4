#include "server/shard/shard.h"

#include <algorithm>
#include <atomic>
#include <span>

#include "common/base/status.h"
#include "common/tensor/chunks.h"
#include "common/tensor/graph.h"
#include "kernels/cpu/vector_math.h"
#include "server/schedule/shard_layout.h"

namespace accrual {
namespace {

constexpr size_t kSquaresInReport = size_t{1} << 18;  // 2 MiB.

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

Shard::Shard(v1::Order::Start start, v1::Shard range, State state, const Runtime& runtime)
    : job_(start.job()),
      start_(std::move(start)),
      range_(std::move(range)),
      runtime_(runtime),
      plan_(job_, start_.rows()),
      threads_(ThreadsFor(range_)),
      aggregator_(plan_, start_.graph().parameters_size(), threads_),
      parameters_(plan_, start_.graph(), range_, start_.position(), std::move(state.buffers),
                  threads_),
      tables_(std::move(state.tables)),
      saver_(*tables_, runtime, std::move(state.row_files)),
      pulls_(*tables_),
      made_in_(start_.has_memory() ? start_.memory().made_in() : start_.incarnation()),
      commit_(start_.memory().commit()),
      holds_all_(start_.hold()) {
  saver_.on_written = [this] { AnswerPulls(); };
}

void Shard::StagePart(const event::Partial& partial) {
  // Slot 0 takes part in every round.
  if (partial.slots.round() != position().rounds(0) || update_due() ||
      partial.values.size() != parameters_.current().weights.size() ||
      !context_.workers->IdOf(partial.stream.get())) {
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
  RETURN_IF_ERROR(pulls_.Add(worker, std::move(pull)));
  AnswerPulls();
  return absl::OkStatus();
}

void Shard::AnswerPulls() {
  if (diverged_ || saver_.behind() || pulls_.empty()) return;
  pulls_.Answer(position().version(), *context_.workers);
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
    case v1::Order::kCommit:
      return Commit(order.commit());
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
      context_.store->Prune(order.prune(), saver_.files());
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
  WorkerTable::Peer* peer = context_.workers->Find(serve.worker());
  if (peer == nullptr) return;
  const Codec codec =
      serve.uncompressed() ? Codec() : PullCodec(start_.job().training(), serve.whole());
  peer->stream->Send(std::exchange(peer->leases, {}),
                     {parameters_.served().weights, codec.On(range_)});
}

absl::Status Shard::Settle(const v1::Order::Settle& settle) {
  auto staged = staged_.extract({settle.worker(), settle.lease()});
  if (!staged || (settle.add() && update_due())) return OrderDoesNotFit();
  auto& [values, rows] = staged.mapped();
  if (settle.hash()) {
    v1::Report report;
    report.mutable_hashed()->set_lease(settle.lease());
    report.mutable_hashed()->set_hash(HashContribution(start_.graph(), range_, values, rows));
    context_.report(std::move(report));
  }
  if (!settle.add()) {
    aggregator_.RestartEarlySum();
    return absl::OkStatus();
  }
  aggregator_.Add(ContributionOf(settle, std::move(values), std::move(rows)));
  if (!update_due()) return absl::OkStatus();
  if (!settle.hold()) {
    Update({});
    return absl::OkStatus();
  }
  uncopied_ = unreported_ = true;
  ReportHeld();
  return absl::OkStatus();
}

void Shard::Withhold(bool on) {
  withheld_ = on;
  ReportHeld();
}

void Shard::ReportHeld() {
  if (!unreported_ || withheld_) return;
  if (std::exchange(uncopied_, false) && copy_ != nullptr) {
    aggregator_.FinishSums();
    copy_->OnHeld(aggregator_.due());
  }
  if (copy_ != nullptr && copy_->behind()) return;
  unreported_ = false;
  for (v1::Report& report : HeldReports()) context_.report(std::move(report));
}

std::vector<v1::Report> Shard::HeldReports() {
  std::vector<v1::Report> reports;
  if (!update_due()) return reports;
  std::vector<double> squares;
  for (const Contribution& gradient : aggregator_.due()) {
    if (!parameters_.clips()) break;
    std::ranges::copy(parameters_.Squares(gradient), std::back_inserter(squares));
    std::ranges::copy(tables_->Squares(gradient.tables), std::back_inserter(squares));
  }
  std::span<const double> rest = squares;
  do {
    const auto part = rest.first(std::min(kSquaresInReport, rest.size()));
    rest = rest.subspan(part.size());
    v1::Report::Held& held = *reports.emplace_back().mutable_held();
    held.mutable_squares()->Assign(part.begin(), part.end());
    held.set_more(!rest.empty());
  } while (!rest.empty());
  return reports;
}

absl::Status Shard::Commit(const v1::Commit& commit) {
  if (commit.norms_size() != std::ssize(aggregator_.due())) return OrderDoesNotFit();
  holds_all_ |= commit.lasting();
  if (!update_due()) return absl::OkStatus();
  Update(commit);
  if (copy_ != nullptr) copy_->OnCommit(commit);
  return absl::OkStatus();
}

// Runs all due updates. Those that were not held have no norms.
void Shard::Update(const v1::Commit& commit) {
  made_in_ = start_.incarnation();
  commit_ = commit;
  std::deque<Contribution>& due = aggregator_.due();
  for (int i = 0; !due.empty(); ++i) {
    const absl::Status status = Apply(due.front(), commit.norms().empty() ? 0 : commit.norms(i));
    due.pop_front();
    if (status.ok()) continue;
    diverged_ = true;
    v1::Report report;
    report.set_diverged(status.message());
    return context_.report(std::move(report));
  }
  AnswerPulls();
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

std::optional<v1::Memory> Shard::memory() const {
  if (diverged_) return std::nullopt;
  v1::Memory memory;
  memory.set_run(start_.run());
  memory.set_version(position().version());
  memory.set_made_in(made_in_);
  *memory.mutable_commit() = commit_;
  if (update_due()) memory.set_held_version(memory.version() + std::ssize(aggregator_.due()));
  memory.set_incarnation(start_.incarnation());
  return memory;
}

bool Reaches(const v1::Memory& own, const v1::Memory& target) {
  if (own.run() != target.run()) return false;
  if (own.version() == target.version()) return own.made_in() == target.made_in();
  return own.held_version() == target.version() && own.incarnation() == target.made_in() &&
         own.held_version() - own.version() == target.commit().norms_size();
}

absl::Status Shard::Resume(const v1::Order::Start& start) {
  absl::Status lost = absl::DataLossError("the state in memory is not the job's");
  const std::optional<v1::Memory> own = memory();
  if (!own || !Reaches(*own, start.memory())) return lost;
  pulls_.Clear();
  staged_.clear();
  saver_.Abandon();
  parameters_.Pin(false);
  tables_->Pin(false);
  full_ = true;  // Reported by the next update, in the new incarnation.
  if (own->version() < start.memory().version()) Update(start.memory().commit());
  if (diverged_) return lost;
  aggregator_.Clear();
  start_ = start;
  holds_all_ = start.hold();
  withheld_ = uncopied_ = unreported_ = full_ = false;
  if (copy_ != nullptr) copy_->OnResume(start);
  return absl::OkStatus();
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
                if (rows.ok()) return context_.store->Save(std::move(checkpoint));
                runtime_.background([saved = event::Saved{name.file(), rows}] { return saved; });
              });
}

}  // namespace accrual
