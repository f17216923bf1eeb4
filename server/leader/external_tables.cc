#include "server/leader/external_tables.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "common/job/tables.h"
#include "common/job/yaml_writer.h"
#include "common/tensor/graph.h"
#include "common/tensor/shape.h"
#include "server/leader/external_model.h"

namespace accrual {
namespace {

constexpr size_t kMaxNameBytes = 200;

const v1::Table* FindTable(const v1::Graph& graph, const std::string& name) {
  const auto found = std::ranges::find(graph.tables(), name, &v1::Table::name);
  return found == graph.tables().end() ? nullptr : &*found;
}

absl::Status CheckTable(const v1::Table& table, const v1::Job& job) {
  const std::string& name = table.name();
  if (name.empty() || name.size() > kMaxNameBytes || Printable(name) != name) {
    return BadInput("its table's name '", Printable(name.substr(0, kMaxNameBytes)),
                    "' is empty, too long or not printable; rename the module");
  }
  const v1::Parameter& tensor = table.tensor();
  const int groups = job.script().groups_size();
  if (!table.column().empty() || !(table.init() >= 0 && std::isfinite(table.init())) ||
      (groups > 0 && (table.group() < 0 || table.group() >= groups)) ||
      (table.has_tensor() &&
       (tensor.shape_size() != 2 || tensor.shape(0) < 1 || tensor.shape(1) != table.dim() ||
        tensor.kind() != v1::Parameter::WEIGHT || !tensor.aliases().empty()))) {
    return BadInput("its table '", name, "' has an invalid column, range, group or tensor");
  }
  // The reader knows each key's range.
  v1::TableSettings read;
  return ReadYaml(WriteYaml(table.settings()), absl::StrCat("its table '", name, "'"), {}, read)
      .status();
}

// The script marks a frozen accrual.Embedding with a frozen tensor that has no name.
bool TakeFrozenMark(v1::Table& table) {
  if (!table.tensor().frozen() || !table.tensor().name().empty()) return false;
  table.clear_tensor();
  return true;
}

// No update touches its rows, so all would expire, and no key ever gets the first values it reads.
void Freeze(v1::Table& table) {
  table.set_init(0);
  table.mutable_settings()->clear_evict_after_rounds();
}

// The script marks its SparseAdam, whose group looks like an Adam's. A job's own optimizer stands
// in place of both.
bool HasSparseAdam(const v1::Table& table, const v1::Job& job) {
  return !job.script().groups().empty() &&
         table.settings().optimizer().type() == v1::RowOptimizer::SPARSE_ADAM;
}

// What the job does to a dense tensor and cannot do to a table. Empty if there is nothing.
std::string NeedsAllRows(const v1::Table& table, const v1::Job& job) {
  if (job.has_local_optimizer()) return "the job takes local steps";
  if (job.has_ema()) return "the job keeps an ema";
  const auto gives_rule = [&](const v1::TableSettings& given) {
    return given.name() == table.name() && given.optimizer().has_type();
  };
  if (std::ranges::any_of(job.tables(), gives_rule)) return "";
  const v1::Optimizer rule = GroupsOf(job)[table.group()];
  if (rule.type() != v1::Optimizer::SGD && rule.type() != v1::Optimizer::ADAGRAD &&
      !HasSparseAdam(table, job)) {
    return "its optimizer is none of SGD, Adagrad and SparseAdam";
  }
  if (rule.momentum() != 0) return "its momentum moves every row in every update";
  if (rule.weight_decay() != 0) return "its weight decay moves every row in every update";
  return "";
}

// Of a table with a tensor.
absl::StatusOr<bool> BecomesTable(const v1::Table& table, const v1::Job& job,
                                  const v1::Graph* stored, std::vector<std::string>& notes) {
  const std::string name = Printable(table.tensor().name().substr(0, kMaxNameBytes));
  const bool trains = IsTrained(table.tensor());
  std::string reason = NeedsAllRows(table, job);
  if (stored != nullptr && FindTable(*stored, table.name()) != nullptr) {
    if (trains && !reason.empty()) {
      notes.push_back(absl::StrCat(name, " stays a table, as the run has it, although ", reason,
                                   "; only the rows that a round looks up are stepped"));
    }
    return true;
  }
  if (!trains) return false;
  if (reason.empty() && stored == nullptr) return true;
  if (reason.empty()) reason = "the run began with it so";
  const std::string note = absl::StrCat(name, " has sparse=True, and stays dense since ", reason);
  if (HasSparseAdam(table, job))
    return BadInput(note, "; SparseAdam needs a table, so change that, or use Adam");
  if (std::ranges::count(job.tables(), table.name(), &v1::TableSettings::name) > 0)
    return BadInput(note, "; change that, or remove tables.", table.name());
  notes.push_back(note);
  return false;
}

// By the names that a message gives them.
std::map<std::string, std::string> FactsOf(const v1::Table& table, bool with_settings) {
  std::map<std::string, std::string> facts;
  if (with_settings) {
    facts = ResultKeys(table.settings());
    facts["init"] = absl::StrCat(table.init());
    if (table.has_group()) facts["parameter group"] = absl::StrCat(table.group());
    facts["requires_grad"] = table.tensor().frozen() ? "false" : "true";
  }
  facts["shape"] = table.has_tensor() ? FormatShape(table.tensor().shape())
                                      : absl::StrCat("[any, ", table.dim(), "]");
  return facts;
}

template <typename... Parts>
absl::Status Differs(const v1::Table& table, const Parts&... parts) {
  return BadInput("its tables differ from the run's (", DescribeTable(table), parts...,
                  "); run the same program on every worker, or start the job with --overwrite");
}

}  // namespace

absl::StatusOr<WorkerLayout> LayOutWorker(const v1::Ready& ready, const v1::Job& job,
                                          const v1::Graph* stored) {
  WorkerLayout layout;
  Tensors tensors = ready.tensors();
  Tables tables;
  std::set<std::string> names;
  std::set<std::string> frozen;
  for (v1::Table table : ready.tables()) {
    if (TakeFrozenMark(table)) frozen.insert(table.name());
    RETURN_IF_ERROR(CheckTable(table, job));
    if (!names.insert(table.name()).second)
      return BadInput("it has two tables named '", table.name(), "'; rename one");
    if (job.script().groups().empty()) table.clear_group();
    if (table.has_tensor()) {
      ASSIGN_OR_RETURN(const bool converted, BecomesTable(table, job, stored, layout.notes));
      if (!converted) continue;
      const auto dense = std::ranges::find(tensors, table.tensor().name(), &v1::Parameter::name);
      if (dense != tensors.end()) tensors.erase(dense);
      table.clear_settings();  // It follows its group, with the job's changes to that.
    }
    tables.Add(std::move(table));
  }
  ASSIGN_OR_RETURN(layout.graph, LayOut(tensors, tables, job));
  RETURN_IF_ERROR(ResolveTables(job, layout.graph));
  for (v1::Table& table : *layout.graph.mutable_tables()) {
    if (frozen.contains(table.name())) Freeze(table);
  }
  return layout;
}

absl::Status CheckWorkerTables(const v1::Graph& theirs, const v1::Graph& expected,
                               bool compare_settings) {
  for (const v1::Table& table : theirs.tables()) {
    if (FindTable(expected, table.name()) == nullptr)
      return Differs(table, " is a table only here");
  }
  for (const v1::Table& table : expected.tables()) {
    const v1::Table* own = FindTable(theirs, table.name());
    if (own == nullptr)
      return Differs(table, " is a table only there", table.has_tensor() ? ", by sparse=True" : "");
    std::map<std::string, std::pair<std::string, std::string>> both;
    for (const auto& [key, value] : FactsOf(*own, compare_settings)) both[key].first = value;
    for (const auto& [key, value] : FactsOf(table, compare_settings)) both[key].second = value;
    const auto show = [](const std::string& value) { return value.empty() ? "unset" : value; };
    for (const auto& [key, pair] : both) {
      if (pair.first == pair.second) continue;
      return Differs(table, " has ", key, " ", show(pair.first), " here and ", show(pair.second),
                     " there");
    }
  }
  return absl::OkStatus();
}

size_t InitialRowsSize(const v1::Graph& graph) {
  size_t count = 0;
  for (const v1::Table& table : graph.tables()) {
    if (table.has_tensor()) count += ElementCount(table.tensor().shape());
  }
  return count * sizeof(float);
}

absl::Status CheckInitialRows(std::string_view rows, const v1::Graph& graph) {
  if (rows.size() != InitialRowsSize(graph))
    return absl::FailedPreconditionError("it did not send all first rows of its tables");
  for (size_t offset = 0; offset < rows.size(); offset += sizeof(float)) {
    float value = 0;
    std::memcpy(&value, &rows[offset], sizeof(value));  // The constants may end anywhere.
    if (!std::isfinite(value)) return BadInput("its initial rows hold NaN or infinity; mend them");
  }
  return absl::OkStatus();
}

}  // namespace accrual
