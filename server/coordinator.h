#pragma once

#include <absl/status/status.h>

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/mailbox.h"
#include "proto/graph.pb.h"
#include "server/accrual.h"
#include "server/admission.h"
#include "server/link.h"
#include "server/plan.h"
#include "server/recorder.h"
#include "server/run_folder.h"
#include "server/scheduler.h"

namespace accrual {

struct CoordinatorOptions {
  int min_workers = 1;  // To start with; later any number will do.
  Clock clock;
  Recorder::ProgressCallback on_progress;
};

// Runs one job: takes workers' messages one at a time, and answers on their links.
class Coordinator {
 public:
  // The references must outlive the coordinator.
  Coordinator(const v1::Job& job, const v1::Graph& graph, Floats weights, const RunFolder& folder,
              CoordinatorOptions options);

  void Handle(Event event);
  // Handles events until the job has ended, and returns its outcome. For `linger` more, unless it
  // is interrupted, it tells workers that come late of the end.
  absl::Status Run(Mailbox<Event>& events, std::chrono::seconds linger);

  // Set once the job has ended; kCancelled if it was interrupted.
  const std::optional<absl::Status>& outcome() const { return outcome_; }

 private:
  struct Peer {
    std::shared_ptr<Link> link;
    std::string name;
    int lanes = 0;  // Until it is ready.
    int64_t version_sent = -1;
  };

  // All that needs the number of rows, which the first worker brings.
  struct Training {
    Training(Coordinator& coordinator, const v1::Ready& first);

    int64_t validation_rows;
    Plan plan;
    Scheduler scheduler;
    Accrual accrual;
    Recorder recorder;
  };

  // An epoch that is trained, and waits for its validation.
  struct EpochEnd {
    int64_t epoch;
    Snapshot snapshot;
    std::vector<LossTotals> slices;
  };

  // These three return a fault of the worker's. A failure of the job goes to End.
  absl::Status OnMessage(Event& event);
  absl::Status OnReady(WorkerId id, const v1::Ready& ready);
  absl::Status OnTrailer(WorkerId id, const v1::Trailer& trailer, Floats contribution);

  void Welcome(const std::shared_ptr<Link>& link, const std::string& name);
  void Drop(const Link* link, const absl::Status& fault);
  absl::Status Accept(const Grant& grant, const LossTotals& totals, Floats contribution);
  absl::Status Diverged(const Grant& grant, std::string_view symptom) const;
  absl::Status Advance();
  void Dispatch();
  int ReadyWorkers() const;
  void End(const absl::Status& outcome);

  const v1::Job& job_;
  const v1::Graph& graph_;
  Floats initial_weights_;
  const RunFolder& folder_;
  const CoordinatorOptions options_;
  Admission admission_;
  std::map<const Link*, WorkerId> ids_;
  std::map<WorkerId, Peer> peers_;
  WorkerId next_id_ = 0;
  std::unique_ptr<Training> run_;
  bool started_ = false;
  std::optional<EpochEnd> epoch_end_;
  RunFacts facts_;
  std::optional<absl::Status> outcome_;
};

}  // namespace accrual
