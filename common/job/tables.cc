#include "common/job/tables.h"

#include <algorithm>
#include <set>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"

namespace accrual {
namespace {

// A row with its state must fit in one message.
constexpr int kMaxDim = 65536;

// Momentum and decay act on every row in every update, so they do not carry over.
v1::RowOptimizer NearestTo(const v1::Optimizer& dense) {
  v1::RowOptimizer rule;
  rule.set_lr(dense.type() == v1::Optimizer::MUON ? dense.adamw_lr() : dense.lr());
  switch (dense.type()) {
    case v1::Optimizer::SGD:
      rule.set_type(v1::RowOptimizer::SGD);
      break;
    case v1::Optimizer::ADAGRAD:
      rule.set_type(v1::RowOptimizer::ADAGRAD);
      rule.set_eps(dense.eps());
      rule.set_lr_decay(dense.lr_decay());
      rule.set_initial_accumulator_value(dense.initial_accumulator_value());
      break;
    default:
      rule.set_type(v1::RowOptimizer::SPARSE_ADAM);
      rule.set_eps(dense.eps());
      *rule.mutable_betas() = dense.betas();
  }
  return rule;
}

void FillTypeDefaults(v1::RowOptimizer& optimizer) {
  const v1::RowOptimizer::Type type = optimizer.type();
  v1::RowOptimizer defaults;
  defaults.set_type(type);
  defaults.set_lr(1e-3);
  defaults.set_weight_decay(0);
  if (type == v1::RowOptimizer::SPARSE_ADAM) {
    defaults.set_eps(1e-8);
    if (optimizer.betas().empty()) {
      for (const double value : {0.9, 0.999}) defaults.add_betas(value);
    }
  } else if (type != v1::RowOptimizer::SGD) {
    defaults.set_lr(1e-2);
    defaults.set_eps(1e-10);
    defaults.set_lr_decay(0);
    defaults.set_initial_accumulator_value(0);
  }
  defaults.MergeFrom(optimizer);
  optimizer = defaults;
}

// An optimizer with a type stands for itself. One without changes the other's keys.
void Override(const v1::RowOptimizer& given, v1::RowOptimizer& rule) {
  if (given.has_type()) rule.Clear();
  if (!given.betas().empty()) rule.clear_betas();
  rule.MergeFrom(given);
}

absl::Status Resolve(const v1::Job& job, v1::Table& table) {
  v1::TableSettings& settings = *table.mutable_settings();
  v1::RowOptimizer rule = NearestTo(GroupsOf(job)[table.group()]);
  Override(settings.optimizer(), rule);
  for (const v1::TableSettings& given : job.tables()) {
    if (given.name() != table.name()) continue;
    Override(given.optimizer(), rule);
    settings.MergeFrom(given);
  }
  FillTypeDefaults(rule);
  *settings.mutable_optimizer() = rule;
  settings.clear_name();
  settings.set_min_count(std::max(settings.min_count(), 1));
  const std::string key = absl::StrCat("tables.", table.name());
  if (table.dim() < 1 || table.dim() > kMaxDim)
    return BadInput(key, ": a row must have 1 to ", FormatCount(kMaxDim), " values");
  if (rule.betas_size() == 1)
    return BadInput(key, ".optimizer.betas: needs two values, as in [0.9, 0.999]");
  if (table.has_tensor() && (settings.min_count() > 1 || settings.has_evict_after_rounds())) {
    return BadInput(key, ": has all of its rows from the start, so it takes no min_count or ",
                    "evict_after_rounds; remove them, or use accrual.Embedding");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveTables(const v1::Job& job, v1::Graph& graph) {
  std::set<std::string> names;
  for (v1::Table& table : *graph.mutable_tables()) {
    names.insert(table.name());
    RETURN_IF_ERROR(Resolve(job, table));
  }
  for (const v1::TableSettings& given : job.tables()) {
    if (names.contains(given.name())) continue;
    return BadInput("tables.", given.name(), ": the model has no such table; ",
                    names.empty() ? "remove it, or add an embedding"
                                  : Suggest(given.name(), {names.begin(), names.end()}));
  }
  if (names.empty()) return absl::OkStatus();
  if (job.has_local_optimizer()) {
    return BadInput("training.push_every: only the servers update a table, so a model with one ",
                    "takes no local steps; use `push_every: 1` and `push: gradients`");
  }
  if (job.has_ema()) return BadInput("ema: the servers keep no average of a table; remove it");
  return absl::OkStatus();
}

std::string DescribeTable(const v1::Table& table) {
  return Printable(table.column().empty()
                       ? table.name()
                       : absl::StrCat(table.name(), " (column ", table.column(), ")"));
}

}  // namespace accrual
