#pragma once

#include <absl/status/status.h>

#include <optional>
#include <string>
#include <vector>

#include "server/leader/model_gather.h"
#include "server/leader/pending_pushes.h"
#include "server/leader/validation.h"
#include "server/output/run_writer.h"

namespace accrual {

// Begins each validation that is due, on a pinned version, and records its score and any best
// model. An epoch ends with one, even if there are no rows to validate on.
class Validator {
 public:
  // The references must outlive it.
  Validator(const v1::Job& job, const v1::Graph& graph, Scheduler& scheduler, ShardGroup& shards,
            ModelGather& model, RunWriter& writer)
      : job_(job),
        graph_(graph),
        scheduler_(scheduler),
        shards_(shards),
        model_(model),
        writer_(writer) {}

  // Takes validations as far as they can go now. An error from either ends the job.
  absl::Status Advance(bool halting);
  absl::Status Take(const Grant& grant, Push push);

  // Null between validations.
  const Validation* current() const { return validation_ ? &*validation_ : nullptr; }
  // Whether its leases are done, and it waits for the shards.
  bool gathering() const { return validation_ && !scheduler_.validating(); }
  // A halt cannot wait until the best version's tables are written. The validation comes again.
  bool abandons(bool halting) const { return halting && !graph_.tables().empty(); }
  // Whether the job is to end before its epochs have.
  bool stopping() const;

 private:
  int64_t version() const { return shards_.own().position().version(); }
  void Begin();
  absl::Status End(const Validation& validation, bool halting);
  void Pin(bool pin);

  const v1::Job& job_;
  const v1::Graph& graph_;
  Scheduler& scheduler_;
  ShardGroup& shards_;
  ModelGather& model_;
  RunWriter& writer_;
  std::optional<Validation> validation_;
  std::optional<v1::Score> total_;  // While the best weights are being gathered.
};

}  // namespace accrual
