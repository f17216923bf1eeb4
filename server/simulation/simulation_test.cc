// Drives the real servers through seeded schedules of faults. SIMULATION_SEED=N runs one alone,
// with the servers' log, or so many from there on as SIMULATION_SCHEDULES says.

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/testing.h"
#include "common/tensor/safetensors.h"
#include "server/checkpoint/store.h"
#include "server/leader/auditor.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"
#include "server/simulation/cluster.h"

namespace accrual::simulation {
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int kSchedules = 400;
#else
constexpr int kSchedules = 10'000;
#endif
constexpr int kParts = 2;
constexpr int kJobs = 200;
// After the last fault, in simulated seconds.
constexpr double kTimeToFinish = 60;

// Of the lines of metrics.jsonl that report one of these events.
std::vector<int64_t> NumbersOf(const MemoryDisk& disk, const std::set<std::string>& events,
                               const char* key) {
  std::vector<int64_t> numbers;
  const Bytes metrics = ValueOf(disk.Read(kMetricsFile));
  for (const std::string_view text : absl::StrSplit(metrics.view, '\n', absl::SkipEmpty())) {
    const auto line = nlohmann::json::parse(text);
    if (events.contains(line["event"])) numbers.push_back(line[key]);
  }
  return numbers;
}

std::vector<int64_t> Validated(const MemoryDisk& disk) {
  return NumbersOf(disk, {"epoch", "validation"}, "version");
}

// The files of the final model's tables, by name.
std::map<std::string, std::string> TablesOf(const MemoryDisk& disk) {
  std::map<std::string, std::string> files;
  for (const auto& [name, bytes] : disk.files) {
    if (name.starts_with("tables/")) files[name] = bytes;
  }
  return files;
}

// A job, and what it does on one shard and one worker with no faults.
struct Reference {
  explicit Reference(uint64_t seed) : job(seed) {
    World world(seed);
    Cluster cluster(world, job, {});
    cluster.AddWorker();
    EXPECT_TRUE(cluster.RunUntil(kTimeToFinish));
    model = ValueOf(cluster.leader_disk().Read(kModelFile));
    best = cluster.leader_disk().Read(kBestModelFile).value_or(Bytes());
    tables = TablesOf(cluster.leader_disk());
    EXPECT_EQ(tables.size(), job.graph.tables().empty() ? 0 : job.graph.tables_size() + 1);
    validated = Validated(cluster.leader_disk());
    EXPECT_GE(validated.size(), 2) << "each epoch has a line";
  }

  ToyJob job;
  Bytes model;
  Bytes best;
  std::map<std::string, std::string> tables;
  std::vector<int64_t> validated;
};

void CheckCounts(std::string_view model) {
  std::array<float, size_t{ToyJob::kTensors} * ToyJob::kTensorSize> weights{};
  std::memcpy(weights.data(), model.data() + model.size() - sizeof(weights), sizeof(weights));
  for (size_t i = 0; i < weights.size(); ++i) {
    ASSERT_EQ(weights[i], i % ToyJob::kTensorSize < ToyJob::kRows ? 2 : 0) << "element " << i;
  }
}

// Under ASP too, the rows that go with a file of weights are of its version.
void CheckCountingTable(const MemoryDisk& disk, const v1::Graph& graph, std::string_view file) {
  const HostBuffer weights = HostBuffer::Allocate(graph.size());
  ASSERT_TRUE(ReadWeights(ValueOf(disk.Read(file)).view, graph, std::vector<bool>(ToyJob::kTensors),
                          weights)
                  .ok());
  const RowList rows = ValueOf(ReadTables(disk, graph, file, weights)).at(0);
  std::vector<float> counts(ToyJob::kTensorSize);
  for (size_t i = 0; i < rows.ids.size(); ++i)
    counts.at(KeyOfId(rows.ids[i])) = rows.values.data()[i];
  EXPECT_THAT(counts, testing::ElementsAreArray(weights.data(), counts.size())) << file;
}

// A line that a full disk refuses waits in memory, where a restart or a rollback loses it. Even
// then, none may come twice or out of order.
void CheckLines(const Cluster& cluster, const std::vector<int64_t>& actual,
                const std::vector<int64_t>& expected) {
  if (cluster.leader_disk_was_full()) {
    EXPECT_THAT(actual, testing::IsSubsetOf(expected));
    EXPECT_TRUE(std::ranges::is_sorted(actual));
  } else {
    EXPECT_EQ(actual, expected);
  }
}

void CheckReports(const Cluster& cluster, const v1::Job& job) {
  const MemoryDisk& disk = cluster.leader_disk();
  const auto summary = nlohmann::json::parse(ValueOf(disk.Read(kSummaryFile)).view);
  EXPECT_EQ(summary.at("examples"), 2 * ToyJob::kRows);
  EXPECT_EQ(summary.at("epochs"), 2);
  EXPECT_EQ(summary.at("train_loss"), (ToyJob::kRows - 1) / 2.0) << "a row's loss is its number";
  if (job.data().has_validation()) {
    EXPECT_EQ(summary.at("validation_loss"), (ToyJob::kValidationRows - 1) / 2.0);
  } else {
    EXPECT_EQ(summary.at("validation_loss"), nullptr);
  }
  // A full disk loses neither: an empty log begins with "start" again, and a job that cannot write
  // "end" cannot write its summary either, so it has not finished.
  for (const char* once : {"start", "end"}) {
    EXPECT_THAT(NumbersOf(disk, {once}, "updates"), testing::SizeIs(1)) << once;
  }
  CheckLines(cluster, NumbersOf(disk, {"epoch"}, "epoch"), {1, 2});
}

nlohmann::json SummaryOf(const Cluster& cluster) {
  return nlohmann::json::parse(ValueOf(cluster.leader_disk().Read(kSummaryFile)).view);
}

void CheckResults(const Cluster& cluster, const Reference& reference) {
  const ToyJob& job = reference.job;
  const MemoryDisk& disk = cluster.leader_disk();
  const Bytes model = ValueOf(disk.Read(kModelFile));
  if (job.counts) CheckCounts(model.view);
  if (job.counts && !job.graph.tables().empty()) {
    CheckCountingTable(disk, job.graph, kModelFile);
    if (job.job.data().has_validation()) CheckCountingTable(disk, job.graph, kBestModelFile);
  }
  if (job.job.training().consistency() == v1::Training::BSP) {
    EXPECT_TRUE(TablesOf(disk) == reference.tables) << "the faults changed the tables";
    EXPECT_TRUE(model.view == reference.model.view) << "the faults changed the model";
    CheckLines(cluster, Validated(disk), reference.validated);
    EXPECT_EQ(SummaryOf(cluster).at("inexact_reasons"), nlohmann::json::array());
  }
  CheckReports(cluster, job.job);
}

void CheckBest(const Cluster& cluster, const Reference& reference) {
  if (cluster.leader_disk_was_full() ||
      reference.job.job.training().consistency() != v1::Training::BSP)
    return;
  EXPECT_TRUE(cluster.leader_disk().Read(kBestModelFile).value_or(Bytes()).view ==
              reference.best.view)
      << "the faults changed the best model";
}

// One job on a cluster that the seed draws.
struct Schedule {
  Schedule(int seed, const Reference& reference, bool standbys)
      : world(seed),
        layout{
            .shards = 1 + world.Below(3), .shared_disk = world.Below(2) == 0, .standbys = standbys},
        trace(__FILE__, __LINE__,
              absl::StrCat("SIMULATION_SEED=", seed, ": ", layout.shards, " shard(s), ",
                           absl::StrJoin(reference.job.settings, " "))),
        cluster(world, reference.job, layout) {
    for (int i = world.Below(3); i >= 0; --i) cluster.AddWorker();
  }

  // Calls `inject` up to so many times, and runs the job to its end.
  bool Run(int most, const std::function<void()>& inject) {
    double time = 0;
    for (int i = world.Below(most); i >= 0; --i) {
      time += world.Between(0, world.Below(4) == 0 ? 0.01 : 0.3);
      world.At(time, nullptr, inject);
    }
    world.At(time, nullptr, [&] { cluster.AddWorker(); });  // It joins after the last fault.
    EXPECT_TRUE(cluster.RunUntil(time + kTimeToFinish)) << "the job does not end";
    return !testing::Test::HasFailure();
  }

  void InjectOnceRedundant() {
    if (cluster.Redundant()) return cluster.InjectServerFault();
    world.After(world.Between(0.05, 0.15), nullptr, [this] { InjectOnceRedundant(); });
  }

  World world;
  const Cluster::Layout layout;
  const testing::ScopedTrace trace;
  Cluster cluster;
};

// In parts, which Bazel runs side by side.
class SimulationTest : public testing::TestWithParam<int> {
 protected:
  // `run` returns whether the schedule came to what it is meant to try, as that share must.
  static void RunAll(int schedules, double share,
                     const std::function<bool(int seed, const Reference&)>& run) {
    const char* chosen = std::getenv("SIMULATION_SEED");
    const char* many = std::getenv("SIMULATION_SCHEDULES");
    int first = GetParam() * schedules / kParts;
    int count = chosen == nullptr ? schedules / kParts : 1;
    ASSERT_TRUE(chosen == nullptr || absl::SimpleAtoi(chosen, &first));
    ASSERT_TRUE(many == nullptr || absl::SimpleAtoi(many, &count));
    if (count > 1) spdlog::set_level(spdlog::level::off);
    std::map<int, Reference> references;
    int telling = 0;
    for (int seed = first; seed < first + count && !HasFailure(); ++seed) {
      if (run(seed, references.try_emplace(seed % kJobs, seed % kJobs).first->second)) ++telling;
    }
    RecordProperty("telling", telling);
    if (!HasFailure() && count > 1) {
      EXPECT_GE(telling, share * count) << "the faults come too late to matter";
    }
  }
};
INSTANTIATE_TEST_SUITE_P(Parts, SimulationTest, testing::Range(0, kParts));

TEST_P(SimulationTest, NoScheduleOfFaultsLosesAnything) {
  RunAll(kSchedules, 0.5, [](int seed, const Reference& reference) {
    Schedule schedule(seed, reference, /*standbys=*/false);
    Cluster& cluster = schedule.cluster;
    if (!schedule.Run(12, [&] { cluster.InjectFault(); })) return false;
    CheckResults(cluster, reference);
    EXPECT_EQ(SummaryOf(cluster).at("faulty_workers"), nlohmann::json::array());
    return ValueOf(CheckpointStore(cluster.leader_disk()).ListAll()).rbegin()->id.incarnation > 1;
  });
}

// Half of these schedules have any faults at any time. In the others, a server fails only while
// every shard has a standby that is ready, and then no update may be undone.
TEST_P(SimulationTest, StandbysLoseNoUpdate) {
  RunAll(kSchedules / 2, 0.3, [](int seed, const Reference& reference) {
    Schedule schedule(seed, reference, /*standbys=*/true);
    Cluster& cluster = schedule.cluster;
    const bool one_at_a_time = schedule.world.Below(2) == 0;
    const auto inject = [&] {
      if (!one_at_a_time) return cluster.InjectFault();
      schedule.world.Below(3) == 0 ? cluster.InjectWorkerFault() : schedule.InjectOnceRedundant();
    };
    if (!schedule.Run(12, inject)) return false;
    CheckResults(cluster, reference);
    EXPECT_EQ(SummaryOf(cluster).at("faulty_workers"), nlohmann::json::array());
    if (one_at_a_time) {
      EXPECT_EQ(cluster.updates_redone(), 0);
      CheckBest(cluster, reference);
    }
    return cluster.takeovers() > 0;
  });
}

// The leader goes on with what its standby has not heard of: it commits, validates and writes a
// checkpoint, and the other shards hold the next update. More faults follow soon after.
TEST_P(SimulationTest, AStandbyThatMissedTheLastMessagesTakesOver) {
  RunAll(kSchedules / 2, 0.3, [](int seed, const Reference& reference) {
    Schedule schedule(seed, reference, /*standbys=*/true);
    Cluster& cluster = schedule.cluster;
    const auto inject = [&] {
      cluster.Redundant() ? cluster.CutOffStandby() : cluster.InjectServerFault();
    };
    if (!schedule.Run(12, inject)) return false;
    CheckResults(cluster, reference);
    return cluster.takeovers() > 0;
  });
}

// A fault may go unnoticed, or be found while too few workers are there to say whose it is.
TEST_P(SimulationTest, AWorkerThatIsBarredLeavesNoTrace) {
  // Only some jobs are audited, so each part must see all of them.
  RunAll(std::max(kSchedules / 5, kParts * kJobs), 0.15, [](int seed, const Reference& reference) {
    if (!IsAudited(reference.job.job) || reference.job.counts) return false;
    Schedule schedule(seed, reference, /*standbys=*/seed / kJobs % 2 == 0);
    Cluster& cluster = schedule.cluster;
    cluster.AddWorker();
    std::string faulty;
    schedule.world.After(schedule.world.Between(0, 0.4), nullptr, [&] {
      ToyWorker& worker = cluster.AddWorker();
      worker.FlipBits(1 + schedule.world.Below(3));
      faulty = absl::StrCat("(", worker.name(), ")");
    });
    if (!schedule.Run(4, [&] { cluster.InjectServerFault(); })) return false;
    const nlohmann::json summary = SummaryOf(cluster);
    if (summary.at("faulty_workers").empty()) return false;
    EXPECT_THAT(summary.at("faulty_workers").get<std::vector<std::string>>(),
                testing::ElementsAre(testing::EndsWith(faulty)));
    CheckResults(cluster, reference);
    CheckBest(cluster, reference);
    return true;
  });
}

}  // namespace
}  // namespace accrual::simulation
