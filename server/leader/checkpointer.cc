#include "server/leader/checkpointer.h"

#include <spdlog/spdlog.h>

#include "common/base/text.h"
#include "server/leader/clean_checkpoints.h"

namespace accrual {

Checkpointer::Checkpointer(const v1::Checkpoint& settings, const v1::Record& record,
                           ShardGroup& shards, std::vector<CheckpointId> kept,
                           const std::optional<Mark>& saved, double now)
    : settings_(settings),
      record_(record),
      shards_(shards),
      kept_(std::move(kept)),
      saved_(saved),
      saved_at_(now),
      attempted_round_(saved ? std::optional(saved->round) : std::nullopt),
      attempted_at_(now) {}

bool Checkpointer::Due(const Mark& mark, double now) const {
  if (writing() || Holds(mark)) return false;
  if (!attempted_round_) return true;
  const int64_t rounds = settings_.every_rounds();
  return (settings_.has_every_rounds() && mark.round / rounds > *attempted_round_ / rounds) ||
         (settings_.has_every_seconds() && now >= attempted_at_ + settings_.every_seconds());
}

void Checkpointer::Begin(int64_t incarnation, const Mark& mark, double now) {
  attempt_ = {{.incarnation = incarnation, .version = mark.version}, mark};
  attempted_round_ = mark.round;
  attempted_at_ = now;
  v1::Order order;
  order.set_save(mark.version);
  shards_.OrderAll(order);
}

bool Checkpointer::OnSaved(std::string_view file, const std::string& error, double now) {
  const std::optional<CheckpointName> name = CheckpointName::Parse(file);
  // Otherwise it was begun before a rollback.
  if (!name || !attempt_ || name->id != attempt_->id) return false;
  attempt_->answered.insert(name->shard);
  if (!error.empty()) {
    attempt_->error = name->shards > 1 ? absl::StrCat("shard ", name->shard, ": ", error) : error;
  }
  if (std::ssize(attempt_->answered) < shards_.size()) return false;

  const Attempt attempt = *attempt_;
  attempt_.reset();
  const bool failed_before = !std::exchange(error_, attempt.error).empty();
  if (error_.empty()) {
    if (failed_before) spdlog::info("checkpoints are being written again");
    if (newest() != attempt.id) kept_.push_back(attempt.id);
    while (std::ssize(kept_) > settings_.keep()) kept_.erase(kept_.begin());
    saved_ = attempt.mark;
    saved_at_ = now;
  } else {
    spdlog::warn("no checkpoint of update {}: {}; the one of update {} is kept",
                 FormatCount(attempt.id.version), Printable(error_), FormatCount(newest().version));
  }
  // After a failure, this removes the files that other shards did write.
  Prune(attempt.id);
  return error_.empty();
}

void Checkpointer::Prune(const CheckpointId& through) const {
  v1::Order order;
  order.mutable_prune()->set_through(CheckpointName{through}.file());
  for (const CheckpointId& id : kept_) order.mutable_prune()->add_keep(CheckpointName{id}.file());
  for (const v1::CleanCheckpoint& clean : record_.clean())
    order.mutable_prune()->add_keep(CheckpointName{IdOf(clean)}.file());
  shards_.OrderAll(order);
}

}  // namespace accrual
