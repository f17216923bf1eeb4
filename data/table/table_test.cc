// Tables as an embedding layer gets them. tests/test_columns.py has one-hot inputs and file
// formats.
#include <xxhash.h>

#include <numeric>

#include "common/base/status.h"
#include "common/base/testing.h"
#include "common/job/job.h"
#include "data/job_data.h"
#include "data/table/cell_values.h"
#include "data/table/times.h"
#include "model/job_graph.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using enum Cell::Type;

Cell Text(std::string_view text) { return {.type = kText, .text = text}; }

int64_t Hash(std::string_view text) {
  return static_cast<int64_t>(XXH3_64bits(text.data(), text.size()));
}

absl::StatusOr<JobData> LoadEmbedded(const std::string& rows,
                                     const std::vector<std::string>& overrides = {}) {
  const std::filesystem::path folder = TestFolder();
  WriteTestFile(folder / "rows.csv", rows);
  const JobFile file = ValueOf(
      ParseJob("{model: {layers: [embedding: {name: ids, dim: 3}, linear: {out_features: 2}]}, "
               "data: {train: {path: rows.csv}, categorical: [user]}, optimizer: {lr: 1}}",
               folder / "job.yaml", overrides));
  const auto make_graph = [&](const v1::Preprocessing& found) { return BuildGraph(file, found); };
  return LoadJobData(file.job, {}, std::nullopt, {.make_graph = make_graph});
}

std::vector<int64_t> Keys(const Dataset& dataset, const std::vector<uint32_t>& rows) {
  std::vector<int64_t> keys(rows.size() * dataset.key_count());
  dataset.GatherKeys(rows, keys.data());
  return keys;
}

TEST(CellTest, AnIntegerIsItsOwnKeyInAnyType) {
  for (const Cell& cell : {Text("-5"), Text("-5.00"), Text("\u22125"), Cell{kInteger, -5},
                           Cell{kFloat32, 0, -5}, Cell{kFloat64, 0, -5}}) {
    EXPECT_EQ(KeyOf(cell), -5) << TextOf(cell);
    EXPECT_EQ(CategoryOf(cell), "-5");
  }
  EXPECT_EQ(KeyOf(Text("9223372036854775807")), INT64_MAX);
  EXPECT_EQ(KeyOf(Text("-9223372036854775808")), INT64_MIN);
  EXPECT_EQ(KeyOf(Text("18446744073709551615")), KeyOf({kUnsigned, -1}));
  EXPECT_EQ(CategoryOf({kUnsigned, -1}), "18446744073709551615");
}

TEST(CellTest, AnyOtherKeyIsTheHashOfOneSpelling) {
  // Stored tables depend on these two numbers.
  EXPECT_EQ(KeyOf(Cell()), 3244421341483603138);
  EXPECT_EQ(KeyOf(Text("abc")), 0x78af5f94892f3950);
  for (const char* gap : {"", "NA", "?", "NaN"}) EXPECT_EQ(KeyOf(Text(gap)), KeyOf(Cell()));
  for (const char* code : {"007", "1e5", "1.5", "-", "18446744073709551616"})
    EXPECT_EQ(KeyOf(Text(code)), Hash(code)) << code;
  for (const char* cafe : {"caf\u00e9", "cafe\u0301", "caf\xe9", "caf\u00e9\u00a0"})
    EXPECT_EQ(KeyOf(Text(cafe)), Hash("caf\u00e9")) << cafe;
  EXPECT_EQ(KeyOf(Text("TRUE")), Hash("true"));
  EXPECT_EQ(KeyOf({kFloat32, 0, 0.1F}), Hash("0.1"));
}

TEST(CellTest, ANumberWithAnExponentIsTheFloatThatWasWritten) {
  for (const auto& [text, value] : {std::pair{"1.2345678E7", 12345678.0},
                                    {"1e+05", 1e5},
                                    {"-1,2e+07", -1.2e7},
                                    {"0E-10", 0},
                                    {"1.0E-5", 1e-5},
                                    {"1e-04", 1e-4}}) {
    EXPECT_EQ(KeyOf(Text(text)), KeyOf({kFloat64, 0, value})) << text;
    EXPECT_EQ(CategoryOf(Text(text)), CategoryOf({kFloat64, 0, value}));
    EXPECT_FALSE(HasLostDigits(Text(text))) << text;
  }
  EXPECT_EQ(KeyOf(Text("1.2345678E7")), 12345678);
  EXPECT_EQ(KeyOf(Text("9007199254740993.000")), 9007199254740993);
  EXPECT_FALSE(HasLostDigits(Text("9007199254740993.000")));
  EXPECT_FALSE(HasLostDigits(Text("9.007199254740991E15")));
  EXPECT_TRUE(HasLostDigits(Text("9.007199254740992E15")));
  EXPECT_TRUE(HasLostDigits(Text("1.2345678901234568e+17")));
  for (const char* code :
       {"68e12345", "68e12", "-68e12", "68e-12345", "1.10", "e-5", "1.5e", "1e-5-2"}) {
    EXPECT_EQ(KeyOf(Text(code)), Hash(code)) << code;
    EXPECT_FALSE(HasLostDigits(Text(code))) << code;
  }
}

TEST(CellTest, ATimeHasOneSpelling) {
  for (const auto& [text, time] : {std::pair{"2024-01-01 00:00:00.000000000", "2024-01-01"},
                                   {"2024-01-01T00:00:00.000Z", "2024-01-01"},
                                   {"2024-01-01 00:00:00+00:00", "2024-01-01"},
                                   {"2024-01-01T10:30", "2024-01-01 10:30:00"},
                                   {"2024-01-01T00:00:00.250000", "2024-01-01 00:00:00.25"},
                                   {"2024-01-01 00:00:00.000-0530", "2024-01-01 00:00:00-05:30"},
                                   {"2024-01-01 10:00:00+01", "2024-01-01 10:00:00+01:00"},
                                   {"00:00:00.000", "00:00:00"}}) {
    EXPECT_EQ(CategoryOf(Text(text)), time);
    EXPECT_EQ(KeyOf(Text(text)), Hash(time)) << text;
    EXPECT_FALSE(SpellingsOfTime(time).empty());
    for (const std::string& other : SpellingsOfTime(time)) EXPECT_EQ(CanonicalTime(other), time);
  }
  for (const char* text : {"12:30", "12:00:00-1300", "2024-01-01T", "2024-01-01 00:00:00 CET"})
    EXPECT_EQ(CategoryOf(Text(text)), text);
}

TEST(CellTest, AFloatHoldsOnlySmallIds) {
  EXPECT_FALSE(HasLostDigits({kFloat32, 0, 0x1p24 - 1}));
  EXPECT_TRUE(HasLostDigits({kFloat32, 0, 0x1p24}));
  EXPECT_FALSE(HasLostDigits({kFloat64, 0, 0x1p24}));
  EXPECT_TRUE(HasLostDigits({kFloat64, 0, -0x1p53}));
}

TEST(CellTest, TellsSpoiledNumbersFromText) {
  for (const char* text :
       {"5", "$5", "12 %", "1,234.5", "1.234,5", "1 000", "(3.5)", "5 €", "<0.1", "inf"})
    EXPECT_TRUE(LooksLikeNumber(Text(text))) << text;
  for (const char* text : {"C85", "10-19", "2024-01-31", "10.0.0.1", "68fd1e64", "-", "12:30"})
    EXPECT_FALSE(LooksLikeNumber(Text(text))) << text;
}

TEST(TableTest, GivesKeysColumnByColumnAndNumbersBesideThem) {
  const JobData data = ValueOf(LoadEmbedded(
      "user,price,shop,label\n9007199254740993,1,a,0\n4,7,b,\n9007199254740992,3,,1\n-1,,b,0\n",
      {"data.standardize=false"}));
  EXPECT_THAT(Keys(data.train, {2, 0, 1}),
              ElementsAre(-1, 9007199254740993, 9007199254740992, Hash("b"), Hash("a"), Hash("")));
  std::vector<float> numbers(4);
  Examples::Scratch scratch;
  ASSERT_OK(data.train.Gather(std::vector<uint32_t>{2, 1}, 0, scratch, numbers.data()));
  EXPECT_THAT(numbers, ElementsAre(2, 1, 3, 0));
  EXPECT_THAT(data.made_graph.input_shape(), ElementsAre(2));
  EXPECT_THAT(data.made_graph.nodes(0).output_shape(), ElementsAre(2 * 3 + 2));
  ASSERT_EQ(data.made_graph.tables_size(), 2);
  EXPECT_EQ(data.made_graph.tables(1).name(), "ids");
  EXPECT_EQ(data.made_graph.tables(1).column(), "shop");
  EXPECT_EQ(data.made_graph.tables(1).settings().optimizer().lr(), 1);
}

TEST(TableTest, KeysFollowTheSplitThroughSeveralBlocks) {
  std::string rows = "user,label\n";
  for (int i = 0; i < 10'000; ++i) absl::StrAppend(&rows, 3 * i, ",", i % 2, "\n");
  const JobData data = ValueOf(LoadEmbedded(rows, {"data.validation_split=0.3"}));
  std::vector<uint32_t> all(7000);
  std::iota(all.begin(), all.end(), 0);
  const std::vector<int64_t> keys = Keys(data.train, all);
  for (const uint32_t row : all) ASSERT_EQ(keys[row], 3 * data.train.ExampleOf(row));
}

TEST(TableTest, NeedsNeitherNumbersNorDenseWeights) {
  const JobData data =
      ValueOf(LoadEmbedded("user,label\n5,0\n6,1\n", {"model.layers=[embedding: {dim: 2}]"}));
  EXPECT_EQ(data.train.feature_count(), 0);
  Examples::Scratch scratch;
  ASSERT_OK(data.train.Gather(std::vector<uint32_t>{0, 1}, 0, scratch, nullptr));
  EXPECT_THAT(data.made_graph.input_shape(), ElementsAre(0));
  EXPECT_EQ(data.made_graph.size(), 64);
  EXPECT_EQ(data.made_graph.tables(0).name(), "0");
}

TEST(TableTest, TheFingerprintCoversKeysAndNotTheirSpelling) {
  const auto fingerprint = [](std::string_view user) {
    const std::string rows = absl::StrCat("user,label\n1,0\n", user, ",1\n");
    return ValueOf(LoadEmbedded(rows)).train.Describe().fingerprint();
  };
  EXPECT_EQ(fingerprint("2"), fingerprint("2.0"));
  EXPECT_NE(fingerprint("9007199254740992"), fingerprint("9007199254740993"));
}

}  // namespace
}  // namespace accrual
