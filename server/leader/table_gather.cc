#include "server/leader/table_gather.h"

#include <algorithm>

#include "common/base/status.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

constexpr double kSecondsBetweenCounts = 1;

// Tasks may outlive the incarnation, so they share all that they use.
struct ExportState {
  ExportState(Disk& disk, const v1::Graph& of, std::string_view weights_file)
      : graph(of), whole(WithTableTensors(of)), writer(disk, graph, weights_file) {}

  const v1::Graph graph;
  const v1::Graph whole;
  TableFilesWriter writer;
};

}  // namespace

TableGather::TableGather(const v1::Graph& graph, ShardGroup& shards, const Runtime& runtime)
    : graph_(graph), shards_(shards), runtime_(runtime), stats_(shards.size()) {}

absl::Status TableGather::OnStats(int shard, const v1::TableStats& stats) {
  if (stats.tables_size() != graph_.tables_size()) return Violation("it has other tables");
  stats_[shard] = stats;
  if (stats.exact() && transfer_) --transfer_->answers_due;
  return absl::OkStatus();
}

absl::Status TableGather::OnBlock(const absl::Cord& block) {
  if (!transfer_ || !transfer_->reading) return Violation("it sent rows unasked");
  if (block.empty()) {
    --transfer_->answers_due;
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(transfer_->blocks.emplace_back(), FromCord(block));
  return absl::OkStatus();
}

void TableGather::OnTick() {
  const double now = runtime_.clock();
  if (graph_.tables().empty() || transfer_ || now < counted_at_ + kSecondsBetweenCounts) return;
  counted_at_ = now;
  v1::Order order;
  order.set_count_rows(false);
  shards_.OrderAll(order);
}

std::vector<v1::JobStatus::Table> TableGather::Describe() const {
  std::vector<v1::JobStatus::Table> sums;
  for (int i = 0; i < graph_.tables_size(); ++i) {
    if (sums.empty() || sums.back().name() != graph_.tables(i).name())
      sums.emplace_back().set_name(graph_.tables(i).name());
    v1::JobStatus::Table& sum = sums.back();
    for (const v1::TableStats& stats : stats_) {
      if (stats.tables().empty()) continue;
      const v1::TableStats::Table& part = stats.tables(i);
      sum.set_rows(sum.rows() + part.rows());
      sum.set_counters(sum.counters() + part.counters());
      sum.set_bytes(sum.bytes() + part.bytes());
      sum.set_hits(sum.hits() + part.hits());
      sum.set_misses(sum.misses() + part.misses());
    }
  }
  return sums;
}

absl::StatusOr<std::optional<HostBuffer>> TableGather::Export(std::string_view weights_file,
                                                              const HostBuffer& weights) {
  if (graph_.tables().empty()) return weights;
  if (!transfer_) {
    const auto state = std::make_shared<ExportState>(runtime_.disk, graph_, weights_file);
    const HostBuffer whole = whole_weights_ = WidenWeights(state->whole, weights);
    const bool has_files = HasTableFiles(graph_);
    Begin({.write =
               [state, whole](int index, const RowBlocks& blocks) {
                 const v1::Table& table = state->whole.tables(index);
                 const RowList rows = SortedRows(blocks);
                 if (!table.has_tensor()) return state->writer.Write(index, rows);
                 FillTensor(table, rows, whole);
                 return absl::OkStatus();
               },
           .finish =
               [state, weights, has_files, update = shards_.served_version()] {
                 return has_files ? state->writer.Finish(update, weights) : absl::OkStatus();
               }});
    if (has_files) {
      InBackground([state, &disk = runtime_.disk, file = std::string(weights_file)] {
        return ClearTables(disk, state->graph, file);
      });
    }
  }
  ASSIGN_OR_RETURN(const bool ended, Advance());
  return ended ? std::optional(std::exchange(whole_weights_, {})) : std::nullopt;
}

absl::StatusOr<std::optional<RowFiles>> TableGather::Join(const CheckpointName& name) {
  if (graph_.tables().empty()) return RowFiles();
  if (!transfer_) {
    const auto writer =
        std::make_shared<RowFileWriter>(runtime_.disk, absl::StrCat(name.file(), kStartRowsSuffix));
    joined_ = std::make_shared<RowFiles>();
    Begin({.with_state = true,
           .write = [writer](int, const RowBlocks& blocks) { return writer->Append(blocks); },
           .finish = [writer, files = joined_]() -> absl::Status {
             ASSIGN_OR_RETURN(*files->Add(), writer->Finish());
             return absl::OkStatus();
           }});
  }
  ASSIGN_OR_RETURN(const bool ended, Advance());
  return ended ? std::optional(*joined_) : std::nullopt;
}

// The number of files follows from that of the rows, so that must not depend on the sweeps.
void TableGather::Begin(Sink sink) {
  transfer_ = std::make_shared<Transfer>(std::move(sink));
  transfer_->answers_due = shards_.size();
  v1::Order order;
  order.set_count_rows(true);
  shards_.OrderAll(order);
}

std::vector<v1::Order::ReadRows> TableGather::CutPieces(bool with_state) const {
  std::vector<v1::Order::ReadRows> pieces;
  for (int table = 0; table < graph_.tables_size(); ++table) {
    int64_t rows = 0;
    for (const v1::TableStats& stats : stats_) rows += stats.tables(table).rows();
    const int count = TableFileCount(graph_.tables(table), rows);
    for (int index = 0; index < count; ++index) {
      v1::Order::ReadRows& piece = pieces.emplace_back();
      piece.set_table(table);
      piece.set_begin(Buckets().Part(index, count).begin);
      piece.set_end(Buckets().Part(index, count).end);
      piece.set_with_state(with_state);
    }
  }
  return pieces;
}

// One piece is read while the one before it is written.
absl::StatusOr<bool> TableGather::Advance() {
  Transfer& transfer = *transfer_;
  while (transfer.status.ok() && transfer.answers_due == 0) {
    if (!transfer.pieces) transfer.pieces = CutPieces(transfer.sink.with_state);
    const std::vector<v1::Order::ReadRows>& pieces = *transfer.pieces;
    if (!transfer.reading && transfer.next < pieces.size()) {
      transfer.reading = true;
      transfer.answers_due = shards_.size();
      v1::Order order;
      *order.mutable_read_rows() = pieces[transfer.next];
      shards_.OrderAll(order);
    } else if (transfer.writing) {
      break;
    } else if (std::exchange(transfer.reading, false)) {
      InBackground(std::bind_front(transfer.sink.write, pieces[transfer.next++].table(),
                                   std::exchange(transfer.blocks, {})));
    } else if (transfer.sink.finish) {
      InBackground(std::exchange(transfer.sink.finish, nullptr));
    } else {
      transfer_.reset();
      return true;
    }
  }
  if (transfer.status.ok()) return false;
  return absl::UnavailableError(
      absl::StrCat(transfer.status.message(), "; once that is mended, ", kHowToResume));
}

void TableGather::InBackground(std::function<absl::Status()> task) {
  transfer_->writing = true;
  runtime_.background([weak = std::weak_ptr(transfer_), task = std::move(task)] {
    return event::Done{[weak, status = task()] {
      if (const std::shared_ptr<Transfer> transfer = weak.lock()) {
        transfer->writing = false;
        transfer->status = status;
      }
    }};
  });
}

}  // namespace accrual
