#pragma once

#include <absl/status/status.h>

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "server/event.h"
#include "server/output/best_file.h"
#include "server/output/best_tables.h"
#include "server/output/metrics_log.h"
#include "server/output/progress.h"
#include "server/output/time_split.h"
#include "server/schedule/plan.h"

namespace accrual {

// Writes a run's output: the log, metrics.jsonl, the models and summary.json. Its counts are those
// of a checkpoint's record, and so roll back with the model.
class RunWriter {
 public:
  struct Watchers {
    std::function<void(const Progress&)> on_progress = {};
    MetricsLog::LinesCallback on_lines = {};
    TimeSplitter::SpanCallback on_span = {};
  };
  struct Worker {
    std::string title;  // With its id.
    std::string name;
    int lanes = 0;
    double examples_per_second = 0;
  };

  // The references must outlive the writer, which sees `position` change. `checkpointed` is as in
  // NamedBests.
  RunWriter(const Runtime& runtime, const v1::Graph& graph, std::string_view constants,
            const Plan& plan, const v1::Position& position, v1::Record record, bool checkpointed,
            const Watchers& watchers);

  v1::Record& record() { return record_; }
  const v1::Record& record() const { return record_; }
  // Copies that are up to date, to go on from.
  v1::Record RecordNow(bool with_preprocessing = true);
  v1::Record RecordForCheckpoint();
  v1::Record RecordForStandby(bool with_preprocessing);
  // Whether a record that is not checkpointed names a best model which is not in the store.
  bool lacks_best() const { return lacks_best_; }
  const NamedBests& named_bests() const { return named_bests_; }
  double ExamplesPerSecond() const;

  // `cause` is why it goes on from a checkpoint, if it does.
  void Begin(int64_t incarnation, std::string_view cause);
  // The training time runs from any assignment to the update after which none is leased.
  void ResumeTraining();
  void PauseTraining();

  void WorkerJoined(const Worker& worker, int workers);
  void WorkerLeft(const Worker& worker, const absl::Status& reason);
  void Checkpointed(int64_t version);

  // Once the weights include these examples.
  void Trained(int64_t round, const v1::Score& score);
  // Before Validated, for a version that is the best so far. See BestTables.
  void ReserveBestTables(int64_t version) { best_tables_.Reserve(version); }
  absl::Status ReplaceBestTables(int64_t version) { return best_tables_.Replace(version); }
  // `score` is empty if the job has no validation data. `best` holds the version's whole weights,
  // as WithTableTensors lays them out, if it is better than the record's best.
  void Validated(int64_t version, bool ends_epoch, const std::optional<v1::Score>& score,
                 HostBuffer best);
  // `models` are the weights and any `ema`, and needed only if `outcome` is OK. Returns `outcome`,
  // or else its own failure.
  absl::Status End(absl::Status outcome, const std::vector<HostBuffer>& models,
                   const std::vector<Worker>& workers);

 private:
  using Json = nlohmann::ordered_json;

  double Seconds() const { return record_.seconds() + clock_() - created_at_; }
  double TrainingSeconds() const;
  void Append(std::string_view event, const Json& fields);
  void AppendProgress();
  void RemoveUnnamedBests();
  double Fraction() const;
  void ReportProgress();
  std::string EndEpoch();
  absl::Status SaveModels(const std::vector<HostBuffer>& models);
  void CountPatience(const v1::Score& score);

  Disk& disk_;
  const Clock& clock_;
  const v1::Graph graph_;  // As the files of weights have it.
  const std::string_view constants_;
  const Plan& plan_;
  const v1::Position& position_;
  v1::Record record_;
  const std::function<void(const Progress&)> on_progress_;
  MetricsLog metrics_log_;
  NamedBests named_bests_;
  BestFile best_file_;
  BestTables best_tables_;

  const double created_at_;
  const double fraction_before_;
  std::optional<double> began_at_;
  std::optional<double> resumed_at_;  // The record's training time runs up to this.
  std::optional<double> last_line_at_;
  v1::Score since_last_line_;
  v1::Position at_last_line_;
  std::optional<double> recent_loss_;
  bool lacks_best_ = false;
};

}  // namespace accrual
