#include <deque>
#include <numeric>

#include "common/base/memory_disk.h"
#include "common/base/random.h"
#include "common/base/status.h"
#include "common/base/testing.h"
#include "common/job/job.h"
#include "common/job/tables.h"
#include "common/net/row_messages.h"
#include "server/table/table_saver.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<int64_t> Range(int64_t begin, int64_t end) {
  std::vector<int64_t> keys(end - begin);
  std::iota(keys.begin(), keys.end(), begin);
  return keys;
}

// One table on one shard, whose background tasks run when the test says so.
class Tables {
 public:
  explicit Tables(const std::string& settings, int dim = 1, size_t memory = SIZE_MAX) {
    *manifest_.mutable_job() =
        ValueOf(ParseJob(kTestJob, "job", {"training.slots=1", "tables.t=" + settings})).job;
    v1::Table& table = *manifest_.mutable_graph()->add_tables();
    table.set_name("t");
    table.set_dim(dim);
    table.set_init(0.5);
    EXPECT_TRUE(ResolveTables(manifest_.job(), *manifest_.mutable_graph()).ok());
    store = std::make_unique<TableStore>(manifest_.job(), manifest_.graph(),
                                         TableStore::Options{.memory = memory});
    saver = std::make_unique<TableSaver>(*store, runtime_, RowFiles());
  }

  // Each occurrence has a gradient of -1.
  void Update(const std::vector<int64_t>& keys) {
    const v1::Table& table = manifest_.graph().tables(0);
    const std::vector<float> gradients(table.dim(), -1);
    const RowStep step(table.settings().optimizer(), ++version_, 1);
    EXPECT_TRUE(
        store->Update({{0, Lookup(keys).Collect(table, gradients.data(), 0, 1)}}, {&step, 1}).ok());
    saver->OnUpdate();
  }

  float Read(int64_t key, bool training) const {
    const RowId id = IdOfKey(key);
    v1::Pull pull;
    pull.set_training(training);
    *pull.add_rows() = RowSlice{0, {&id, 1}, {}}.ToMessage(false);
    return store->Read(pull).data()[0];
  }

  RowList Rows() const {
    v1::Order::ReadRows all;
    all.set_end(kBuckets);
    return SortedRows(store->Copy(all));
  }

  void BeginSave() {
    manifest_.mutable_position()->set_version(version_);
    saved.reset();
    saver->Save({{1, version_}}, [this](const absl::Status& status) { saved = status; });
  }

  bool RunTask() {
    if (tasks_.empty()) return false;
    const Runtime::Task task = tasks_.front();
    tasks_.pop_front();
    std::get<event::Done>(task().value_or(Event())).then();
    return true;
  }

  void Save() {
    BeginSave();
    while (RunTask()) {
    }
  }

  absl::StatusOr<RowList> SavedRows() const {
    RowBlocks blocks;
    for (const v1::RowFile& file : saver->files()) RETURN_IF_ERROR(ReadRowFile(disk, file, blocks));
    return ValueOf(RowsOf(manifest_, blocks)).at(0);
  }

  MemoryDisk disk;
  std::unique_ptr<TableStore> store;
  std::unique_ptr<TableSaver> saver;
  std::optional<absl::Status> saved;

 private:
  v1::Manifest manifest_;
  int64_t version_ = 0;
  std::deque<Runtime::Task> tasks_;
  const Runtime runtime_{
      disk, {}, [this](Runtime::Task task) { tasks_.push_back(std::move(task)); }};
};

void ExpectSame(const RowList& actual, const RowList& expected) {
  EXPECT_TRUE(actual.ids == expected.ids);
  EXPECT_TRUE(actual.values.bytes() == expected.values.bytes());
}

TEST(TableTest, APullLeavesNoTrace) {
  Tables tables("{optimizer: {type: sgd, lr: 1}}");
  const float first = tables.Read(5, /*training=*/true);
  EXPECT_NE(first, 0);
  EXPECT_NE(first, tables.Read(6, /*training=*/true));
  EXPECT_EQ(tables.Read(5, /*training=*/false), 0);
  EXPECT_TRUE(tables.Rows().ids.empty());
  tables.Update({5, 5});
  EXPECT_EQ(tables.Read(5, /*training=*/false), first + 2);
  const v1::TableStats::Table stats = tables.store->Stats(false).tables(0);
  EXPECT_THAT((std::array{stats.rows(), stats.hits(), stats.misses()}), ElementsAre(1, 1, 3));
}

TEST(TableTest, AKeyIsAdmittedByItsOccurrences) {
  const float first = Tables("{}").Read(5, /*training=*/true);
  Tables tables("{optimizer: {type: sgd, lr: 1}, min_count: 3}");
  tables.Update({5, 5, 6});
  EXPECT_EQ(tables.Read(5, /*training=*/true), 0);
  tables.Update({5, 6});
  EXPECT_EQ(tables.Read(5, /*training=*/true), first);
  EXPECT_EQ(tables.Read(6, /*training=*/true), 0);
  EXPECT_EQ(tables.store->Stats(false).tables(0).counters(), 1);
}

TEST(TableTest, RowsAndCountsAreEvictedByTheRound) {
  Tables tables("{min_count: 2, evict_after_rounds: 2}");
  tables.Update({5, 5, 6});
  tables.Update({});
  EXPECT_NE(tables.Read(5, /*training=*/true), 0);
  tables.Update({});
  EXPECT_EQ(tables.Read(5, /*training=*/true), 0);
  tables.Update({6});
  EXPECT_TRUE(tables.Rows().ids.empty()) << "its count began again";
}

TEST(TableTest, EvictionBoundsTheMemory) {
  Tables tables("{evict_after_rounds: 10}");
  int64_t bytes = 0;
  for (int64_t round = 0; round < 400; ++round) {
    tables.Update(Range(1000 * round, 1000 * (round + 1)));
    if (round == 50) bytes = tables.store->Stats(false).tables(0).bytes();
  }
  EXPECT_LT(tables.store->Stats(false).tables(0).bytes(), 3 * bytes / 2);
  EXPECT_EQ(tables.store->Stats(true).tables(0).rows(), 10'000);
}

TEST(TableTest, AValidationReadsThePinnedRows) {
  Tables tables("{optimizer: {type: sgd, lr: 1}, evict_after_rounds: 1}");
  tables.Update({1, 2});
  const RowList pinned = tables.Rows();
  const float one = tables.Read(1, /*training=*/false);
  tables.store->Pin(true);
  for (int round = 0; round < 3; ++round) tables.Update({1, 3});
  EXPECT_EQ(tables.Read(1, /*training=*/false), one);
  EXPECT_EQ(tables.Read(3, /*training=*/false), 0);
  EXPECT_GT(tables.Read(1, /*training=*/true), one + 2);
  ExpectSame(tables.Rows(), pinned);
  tables.store->Pin(false);
  EXPECT_THAT(tables.Rows().ids, testing::UnorderedElementsAre(IdOfKey(1), IdOfKey(3)));
}

TEST(TableTest, ASaveHoldsItsRoundWhileTrainingGoesOn) {
  Tables tables("{optimizer: {type: adagrad}, evict_after_rounds: 6}", 32);
  tables.Update(Range(0, 60'000));
  uint64_t draws = 0;
  for (int save = 0; save < 6; ++save) {
    const RowList before = tables.Rows();
    tables.BeginSave();
    do {
      std::vector<int64_t> keys(3000);
      for (int64_t& key : keys) key = static_cast<int64_t>(RandomBits(1, draws++) % 80'000);
      tables.Update(keys);
    } while (tables.RunTask() && tables.RunTask() && tables.RunTask() && !tables.saved);
    ASSERT_EQ(tables.saved, absl::OkStatus());
    ExpectSame(ValueOf(tables.SavedRows()), before);
  }
}

TEST(TableTest, ADeltaHoldsWhatHasChangedSinceTheLastGoodSave) {
  Tables tables("{optimizer: {type: rowwise_adagrad}}", 16);
  tables.Update(Range(0, 10'000));
  tables.Save();
  tables.Update(Range(0, 500));
  tables.disk.full = true;
  tables.Save();
  EXPECT_THAT(tables.saved.value_or(absl::OkStatus()).message(), HasSubstr("No space left"));
  tables.disk.full = false;
  tables.Update(Range(400, 1000));
  tables.Save();
  ASSERT_EQ(tables.saver->files().size(), 2);
  EXPECT_NEAR(tables.saver->files()[1].bytes(), 1000 * 76, 1000);
  ExpectSame(ValueOf(tables.SavedRows()), tables.Rows());

  tables.Update(Range(0, 10'000));
  tables.Save();
  EXPECT_EQ(tables.saver->files().size(), 1) << "a base has fewer bytes than all deltas";
}

TEST(TableTest, TrainingWaitsForASlowDisk) {
  Tables tables("{}", 64);
  tables.Update(Range(0, 60'000));
  tables.BeginSave();
  EXPECT_FALSE(tables.saver->behind());
  tables.Update(Range(0, 60'000));
  EXPECT_TRUE(tables.saver->behind());
  while (tables.RunTask()) {
  }
  EXPECT_FALSE(tables.saver->behind());
}

TEST(TableTest, EveryDamagedByteIsNoticed) {
  Tables tables("{}");
  tables.Update({1, 2, 3});
  tables.Save();
  for (char& byte : tables.disk.files.begin()->second) {
    byte ^= 1;
    EXPECT_TRUE(absl::IsDataLoss(tables.SavedRows().status()));
    byte ^= 1;
  }
  EXPECT_TRUE(tables.SavedRows().ok());
}

TEST(TableTest, ItsMemoryHasALimit) {
  Tables tables("{}", 16, size_t{1} << 20);
  tables.Update(Range(0, 1000));
  EXPECT_TRUE(tables.store->CheckMemory().ok());
  tables.Update(Range(0, 20'000));
  EXPECT_THAT(tables.store->CheckMemory().message(), HasSubstr("is t, with 20,000 rows"));
}

TEST(TableTest, AWorkersRowsAreChecked) {
  const Tables tables("{}", 2);
  const auto check = [&](int table, std::vector<RowId> ids, size_t floats, float value = 0) {
    return tables.store->Check({{table, {std::move(ids), HostBuffer::Filled(floats, value)}}});
  };
  EXPECT_TRUE(ValueOf(check(0, {1, 2}, 4)));
  EXPECT_FALSE(ValueOf(check(0, {1, 2}, 4, NAN)));
  EXPECT_FALSE(check(1, {1, 2}, 4).ok());
  EXPECT_FALSE(check(0, {2, 2}, 4).ok());
  EXPECT_FALSE(check(0, {1, 2}, 3).ok());
}

}  // namespace
}  // namespace accrual
