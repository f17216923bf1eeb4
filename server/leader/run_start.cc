#include "server/leader/run_start.h"

#include <absl/strings/str_join.h>
#include <google/protobuf/util/message_differencer.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/status.h"
#include "common/job/columns.h"
#include "common/job/job.h"
#include "common/job/preprocessing.h"
#include "common/job/tables.h"
#include "common/tensor/graph.h"
#include "server/checkpoint/constants.h"
#include "server/output/model_info.h"
#include "server/schedule/plan.h"
#include "server/shard/parameter_store.h"
#include "server/table/table_store.h"

namespace accrual {
namespace {

using google::protobuf::util::MessageDifferencer;

int64_t SlowestRound(const v1::Position& position) {
  return position.rounds().empty() ? 0 : std::ranges::min(position.rounds());
}

// Whether a round and a slot name the same rows in both.
bool SameRounds(const v1::Job& a, const v1::Job& b) {
  const auto keys = [](const v1::Job& job) {
    const v1::Training& training = job.training();
    return std::tuple(job.seed(), job.data().partition(), job.data().shuffle(),
                      job.data().drop_last(), training.slots(), training.batch_size(),
                      training.push_every(), training.consistency(), training.max_staleness());
  };
  return keys(a) == keys(b);
}

// For each tensor that trains: what its optimizer keeps.
auto StateOf(const v1::Job& job, const v1::Graph& graph) {
  const std::vector<v1::Optimizer> groups = GroupsOf(job);
  std::map<std::string, std::tuple<v1::Optimizer::Type, bool, bool, bool>> state;
  for (const v1::Parameter& tensor : graph.parameters()) {
    if (!IsTrained(tensor)) continue;
    const v1::Optimizer& group = groups[tensor.group()];
    state[tensor.name()] = {group.type(), group.momentum() > 0, group.centered(), group.amsgrad()};
  }
  return state;
}

// Carries another run's checkpoint over to `plan`.
void Adapt(Checkpoint& checkpoint, const Plan& plan, const v1::Graph& graph,
           const v1::DataInfo& data) {
  v1::Manifest& manifest = checkpoint.manifest;
  v1::Position& position = *manifest.mutable_position();
  const v1::Record before = std::exchange(*manifest.mutable_record(), {});
  v1::Record& record = *manifest.mutable_record();
  const v1::Job& job = plan.job();
  const Plan old_plan(manifest.job(), before.train_data().rows());
  const int64_t epoch = old_plan.EpochOf(SlowestRound(position));
  record.set_epochs_ended(epoch);
  record.set_validated_version(position.version());
  record.set_training_seconds(before.training_seconds());
  *record.mutable_time() = before.time();
  *record.mutable_departures() = before.departures();
  record.add_departures("it was resumed from another run");

  // Under ASP, a slot may have run past the end of a shorter job.
  const bool fits = std::ranges::max(position.rounds()) <= plan.rounds() ||
                    job.training().consistency() == v1::Training::BSP;
  if (SameRounds(manifest.job(), job) && fits && data.rows() == before.train_data().rows() &&
      (!plan.stream() || MessageDifferencer::Equals(data, before.train_data()))) {
    *record.mutable_open_epochs() = before.open_epochs();
    record.mutable_open_epochs()->erase(epoch - 1);
  } else {
    spdlog::warn("the rows are dealt differently now, so epoch {} starts over", epoch + 1);
    position.mutable_rounds()->Clear();
    position.mutable_rounds()->Resize(plan.slots(), epoch * plan.rounds_per_epoch());
    position.clear_cursors();
    if (!plan.stream()) position.set_examples(epoch * plan.examples_per_epoch());
    position.set_optimizer_round(0);
  }

  if (StateOf(manifest.job(), manifest.graph()) != StateOf(job, graph) ||
      StateBuffers(old_plan) != StateBuffers(plan) || manifest.job().has_ema() != job.has_ema()) {
    spdlog::warn("the optimizer keeps other state now, which starts afresh");
    checkpoint.buffers.resize(1);
    position.set_optimizer_version(position.version());
    position.set_optimizer_round(SlowestRound(position));
    position.clear_skipped_updates();
  }
}

// Loading then fits another run's rows to this one's settings.
void AdoptRows(Checkpoint& checkpoint, const v1::Graph& graph) {
  v1::Manifest& manifest = checkpoint.manifest;
  v1::Position& position = *manifest.mutable_position();
  manifest.clear_row_files();
  for (RowBlock& block : checkpoint.rows) {
    if (std::exchange(block.header.adopted, 1) == 0)
      block.header.rounds = RoundsOf(manifest.job(), position.version());
  }
  for (int i = 0; i < position.table_steps_size(); ++i) {
    const auto rule = [&](const v1::Graph& of) {
      return of.tables(i).settings().optimizer().type();
    };
    if (rule(manifest.graph()) == rule(graph)) continue;
    spdlog::warn("{} has another optimizer now, which starts afresh",
                 DescribeTable(graph.tables(i)));
    position.set_table_steps(i, 0);
  }
}

}  // namespace

RowBlocks TakeTableTensors(const v1::Graph& graph, std::string& constants) {
  RowBlocks blocks;
  size_t offset = ConstantsSize(graph);
  for (int index = 0; index < graph.tables_size(); ++index) {
    const v1::Table& table = graph.tables(index);
    if (!table.has_tensor()) continue;
    std::vector<RowId> ids(table.tensor().shape(0));
    for (int64_t key = 0; key < std::ssize(ids); ++key) ids[key] = IdOfKey(key);
    const HostBuffer values = HostBuffer::Allocate(ids.size() * table.dim());
    offset += constants.copy(reinterpret_cast<char*>(values.data()), values.bytes().size(), offset);
    AppendStartRows(index, table.dim(), ids, values.data(), blocks);
  }
  if (!blocks.empty()) constants.resize(ConstantsSize(graph));
  return blocks;
}

absl::Status CheckSameTables(const v1::Graph& before, const v1::Graph& now) {
  const auto describe = [](const v1::Graph& graph) {
    const std::string list = absl::StrJoin(graph.tables(), ", ", [](std::string* out, auto& table) {
      absl::StrAppend(out, DescribeTable(table), " of ", table.dim());
    });
    return list.empty() ? "none" : list;
  };
  if (describe(before) == describe(now)) return absl::OkStatus();
  return BadInput("--resume-from: that run has the tables ", describe(before), ", and this one ",
                  describe(now), "; keep them as they were");
}

Checkpoint FromWeights(HostBuffer weights) {
  Checkpoint checkpoint;
  checkpoint.manifest.mutable_record()->set_init_fingerprint(Checksum(weights.bytes()));
  checkpoint.buffers.push_back(std::move(weights));
  return checkpoint;
}

absl::Status CheckCanResumeFrom(const Checkpoint& other, const v1::Job& job,
                                const v1::Graph& graph) {
  const v1::Manifest& manifest = other.manifest;
  const auto same = [](const v1::Parameter& a, const v1::Parameter& b) {
    return a.name() == b.name() && a.offset() == b.offset() &&
           std::ranges::equal(a.shape(), b.shape());
  };
  // An external model is compared once a worker brings it.
  if (!(IsExternal(job) && IsExternal(manifest.job())) &&
      !std::ranges::equal(manifest.graph().parameters(), graph.parameters(), same)) {
    return BadInput("its model has other parameters than this job's (",
                    absl::StrJoin(JobDifferences(manifest.job(), job), "; "),
                    "); keep the layers that have weights as they were");
  }
  const Plan plan(manifest.job(), manifest.record().train_data().rows());
  if (const int64_t epochs = plan.EpochOf(SlowestRound(manifest.position()));
      epochs >= MaxEpochs(job)) {
    return BadInput("it has trained ", epochs, " epoch(s) already; raise training.epochs");
  }
  if (const int64_t updates = manifest.position().version();
      job.training().has_max_updates() && updates >= job.training().max_updates()) {
    return BadInput("it has made ", updates, " update(s) already; raise training.max_updates");
  }
  return absl::OkStatus();
}

v1::Preprocessing PreprocessingToFollow(const std::optional<Checkpoint>& start_from,
                                        const Disk& disk) {
  const std::optional<v1::Preprocessing> stored =
      start_from ? start_from->manifest.record().preprocessing() : StoredPreprocessing(disk);
  v1::Preprocessing followed = PreprocessingToFollow(stored.value_or(v1::Preprocessing()));
  if (start_from || !stored) followed.set_version(kPreprocessingVersion);
  return followed;
}

v1::Preprocessing PreprocessingToFollow(v1::Preprocessing stored) {
  // Workers find these themselves.
  stored.clear_classes();
  stored.clear_mean();
  stored.clear_std();
  return stored;
}

absl::Status CheckSameMeaning(const v1::Preprocessing& before, const v1::Preprocessing& now) {
  for (const auto& [what, old_list, new_list] :
       {std::tuple{"columns", &before.columns(), &now.columns()},
        {"classes", &before.classes(), &now.classes()}}) {
    if (std::ranges::equal(*old_list, *new_list)) continue;
    const std::set<std::string_view> known(old_list->begin(), old_list->end());
    for (int i = 0; i < std::min(old_list->size(), new_list->size()); ++i) {
      const std::string& is = new_list->Get(i);
      if (is == old_list->Get(i) || !known.contains(is)) continue;
      return BadInput("--resume-from: the data has its ", what,
                      " in another order than that run: '", is, "' in the place of '",
                      old_list->Get(i), "'; restore the order");
    }
    spdlog::warn("the data has other {} than the run that this one resumes from", what);
  }
  // A worker keeps the encodings wherever it can.
  const bool tables = !InputsOfColumns(before).empty() && !InputsOfColumns(now).empty();
  if (tables && (!SameEncodings(before, now) || InputCount(before) != InputCount(now))) {
    return BadInput(
        "--resume-from: the table's columns become other inputs than in that run; give ",
        "it the same columns, and keep data.categorical and any embedding layer");
  }
  if (!std::ranges::equal(before.mean(), now.mean()) ||
      !std::ranges::equal(before.std(), now.std()) || before.first_index() != now.first_index()) {
    spdlog::warn(
        "inputs are standardized or numbered otherwise than in the run that this one resumes from");
  }
  return absl::OkStatus();
}

Checkpoint MakeFirstCheckpoint(Checkpoint source, const v1::Job& job, const v1::Graph& graph,
                               const v1::Ready& first) {
  v1::Manifest& manifest = source.manifest;
  if (manifest.has_job()) AdoptRows(source, graph);
  if (!manifest.position().rounds().empty()) {
    Adapt(source, Plan(job, first.train().rows()), graph, first.train());
  } else if (manifest.has_job()) {
    source.manifest = FromWeights(source.buffers.front()).manifest;  // That run had not begun.
    source.buffers.resize(1);
  }
  manifest.mutable_shard()->set_count(1);
  manifest.mutable_shard()->set_end(graph.size());
  *manifest.mutable_job() = job;
  *manifest.mutable_graph() = graph;
  v1::Record& record = *manifest.mutable_record();
  *record.mutable_train_data() = first.train();
  *record.mutable_validation_data() = first.validation();
  *record.mutable_preprocessing() = first.preprocessing();
  record.add_platforms(first.platforms(0));
  record.clear_clean();
  record.clear_audited_rounds();
  if (IsExternal(job)) record.set_init_fingerprint(first.init_fingerprint());
  return source;
}

void NoteRaisedEpochs(const v1::Job& job, v1::Manifest& manifest) {
  if (!Extends(job, manifest.job())) return;
  const bool epochs = MaxEpochs(job) > MaxEpochs(manifest.job());
  const std::string_view key = epochs ? "training.epochs" : "training.max_updates";
  const int64_t before =
      epochs ? MaxEpochs(manifest.job()) : manifest.job().training().max_updates();
  const int64_t after = epochs ? MaxEpochs(job) : job.training().max_updates();
  if (job.schedule().type() != v1::Schedule::COSINE || manifest.position().version() == 0) {
    return spdlog::info("{} rises from {} to {}; the schedule goes on as it was", key, before,
                        after);
  }
  const auto rate = [&](const v1::Job& of) {
    const auto at = static_cast<double>(manifest.position().examples());
    return job.optimizer().lr() * Plan(of, manifest.record().train_data().rows()).LrFactor(at, at);
  };
  spdlog::warn(
      "{} rises from {} to {}, which stretches the cosine schedule: the rate jumps "
      "from {:.3g} to {:.3g}",
      key, before, after, rate(manifest.job()), rate(job));
  manifest.mutable_record()->add_departures(
      absl::StrCat(key, " rose from ", before, " under a cosine schedule"));
}

}  // namespace accrual
