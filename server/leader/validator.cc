#include "server/leader/validator.h"

#include "common/base/status.h"
#include "server/output/score.h"

namespace accrual {

// Under ASP, another may fall due during one.
absl::Status Validator::Advance(bool halting) {
  while (true) {
    if (!validation_) Begin();
    if (!validation_) return absl::OkStatus();
    if (!scheduler_.training_in_flight()) writer_.PauseTraining();
    if (!scheduler_.validating() && validation_->needs_scoring()) scheduler_.BeginScoring();
    if (scheduler_.validating()) return absl::OkStatus();
    RETURN_IF_ERROR(End(*validation_, halting));
    if (validation_) return absl::OkStatus();
  }
}

absl::Status Validator::Take(const Grant& grant, Push push) {
  if (!validation_) return absl::OkStatus();
  if (push.trailer.stop()) validation_->Stop();
  if (grant.kind == v1::Lease::SCORE) {
    validation_->AddScoring(push.trailer);
    return absl::OkStatus();
  }
  return validation_->AddSlice(grant.first, ScoreOf(push.trailer, scheduler_.RowsIn(grant.first)),
                               std::move(push.outputs));
}

// Only if one is due. That depends on checkpointed state alone, so no rollback skips or adds one.
void Validator::Begin() {
  if (!shards_.own().settled()) return;
  const v1::Record& record = writer_.record();
  // The slot that ended this epoch now waits, so no other epoch ends before the validation does.
  const bool ends_epoch = scheduler_.epochs_trained() > record.epochs_ended();
  const int64_t every = job_.training().validate_every();
  const bool periodic = every > 0 && version() / every > record.validated_version() / every;
  // Under ASP, answers come in during a validation, and the last one must score the final model.
  const bool last = stopping() && version() > record.validated_version();
  if (!ends_epoch && !periodic && !last) return;
  validation_.emplace(job_, scheduler_.validation_slices(), ends_epoch);
  scheduler_.BeginValidation();
  Pin(true);
}

// Leaves it open while the weights and their tables are on their way.
absl::Status Validator::End(const Validation& validation, bool halting) {
  const int64_t version = shards_.served_version();
  std::optional<HostBuffer> best = HostBuffer();
  if (scheduler_.validation_slices() > 0) {
    if (!total_) total_ = validation.Total();
    RETURN_IF_ERROR(CheckHasBestMetric(job_, *total_));
    if (IsBetter(job_, *total_, writer_.record().best())) {
      if (abandons(halting)) return absl::OkStatus();
      writer_.ReserveBestTables(version);
      ASSIGN_OR_RETURN(best, model_.Served(BestTables::AsideName(version)));
      if (best) RETURN_IF_ERROR(writer_.ReplaceBestTables(version));
    }
  }
  if (!best) return absl::OkStatus();
  if (validation.stops()) writer_.record().set_stopped(true);
  writer_.Validated(version, validation.ends_epoch(), std::exchange(total_, std::nullopt),
                    *std::move(best));
  validation_.reset();
  Pin(false);
  return absl::OkStatus();
}

// While pinned, every shard keeps serving and gathering its present version.
void Validator::Pin(bool pin) {
  v1::Order order;
  order.set_pin(pin);
  shards_.OrderAll(order);
}

bool Validator::stopping() const {
  const v1::Training& training = job_.training();
  return OutOfPatience(job_, writer_.record()) || writer_.record().stopped() ||
         (training.has_max_updates() && version() >= training.max_updates());
}

}  // namespace accrual
