#pragma once

#include <absl/status/statusor.h>

#include <functional>
#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "kernels/loss.h"
#include "server/accrual.h"
#include "server/plan.h"
#include "server/progress.h"
#include "server/run_folder.h"

namespace accrual {

// Seconds on a steady clock, since the server started.
using Clock = std::function<double()>;

struct Score {
  LossTotals totals;
  int64_t examples = 0;

  void Add(const Score& other);
  double loss() const { return totals.loss / static_cast<double>(examples); }
  double accuracy() const { return totals.correct / static_cast<double>(examples); }
};

// What only the coordinator knows about a run.
struct RunFacts {
  int64_t bytes_pushed = 0;
  int64_t bytes_pulled = 0;
  uint64_t data_fingerprint = 0;
  v1::DeviceMemory device_memory;
  int workers = 0;  // The most at one time.
  std::vector<std::string> inexact_reasons;
};

// Writes down what happens: the log, metrics.jsonl, the models and summary.json.
class Recorder {
 public:
  using ProgressCallback = std::function<void(const Progress&)>;

  // The references must outlive the recorder.
  Recorder(const RunFolder& folder, const v1::Graph& graph, const Plan& plan,
           const Accrual& accrual, Clock clock, ProgressCallback on_progress);

  absl::Status Begin();
  // The training time runs from any assignment to the update after which none is out.
  void ResumeTraining();
  void PauseTraining();

  // After the contribution has been added to the accrual.
  absl::Status Trained(int64_t round, const Score& score);
  // `epoch` counts from 0, and `snapshot` holds the weights at its end.
  absl::Status EndEpoch(int64_t epoch, const Snapshot& snapshot,
                        const std::optional<Score>& validation);
  // Writes the model only if `outcome` is OK. Returns `outcome`, or else its own failure.
  absl::Status End(absl::Status outcome, const RunFacts& facts);

 private:
  using Json = nlohmann::ordered_json;

  double TrainingSeconds() const;
  bool has_accuracy() const { return plan_.job().loss() != v1::Job::MSE; }
  void AddScore(const std::string& prefix, const std::optional<Score>& score, Json& json) const;
  absl::Status Append(std::string_view event, const Json& fields);
  void ReportProgress();

  const RunFolder& folder_;
  const v1::Graph& graph_;
  const Plan& plan_;
  const Accrual& accrual_;
  const Clock clock_;
  const ProgressCallback on_progress_;
  FileDescriptor metrics_;

  double began_at_ = 0;
  double training_seconds_ = 0;  // Before `resumed_at_`.
  std::optional<double> resumed_at_;
  std::optional<double> last_line_at_;
  Score since_last_line_;
  std::optional<double> recent_loss_;
  std::map<int64_t, Score> open_epochs_;
  int64_t epochs_ended_ = 0;
  std::optional<Score> train_;
  std::optional<Score> validation_;
  std::optional<Score> best_;
  int64_t best_epoch_ = 0;
};

}  // namespace accrual
