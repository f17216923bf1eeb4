// Random rows, saved in random ways, come back as they were.
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "common/base/status.h"
#include "common/base/testing.h"
#include "common/job/preprocessing.h"
#include "data/part_reader.h"
#include "data/table/table.h"

namespace accrual {
namespace {

using testing::ElementsAre;

// NOLINTNEXTLINE(bugprone-random-generator-seed): each trial seeds it.
class TextReadersTest : public testing::Test {
 protected:
  static absl::StatusOr<Part> Table(const std::string& text, Reading& reading) {
    return ReadTable(std::array{TableSource{"file", [&] { return Bytes{text, nullptr}; }}},
                     reading);
  }

  static absl::StatusOr<Part> Libsvm(const std::string& text, Reading& reading) {
    const std::unique_ptr<PartReader> reader = MakeLibsvmReader(reading);
    RETURN_IF_ERROR(reader->Add("file", text));
    return reader->Finish();
  }

  template <auto kRead>
  absl::StatusOr<Part> Read(const std::string& text, int features) {
    v1::Graph graph;
    graph.add_input_shape(features);
    graph.add_nodes()->add_output_shape(2);
    Reading reading{job_, graph, Reading::Purpose::kTrain};
    reading.preprocessing.set_version(version_);
    absl::StatusOr<Part> part = kRead(text, reading);
    found_ = reading.preprocessing;
    return part;
  }

  static std::vector<float> Values(const std::optional<Array>& array) {
    const auto values = ValuesIn<float>(array.value_or(Array()).bytes);
    return {values.begin(), values.end()};
  }

  bool Sometimes() { return random_() % 3 == 0; }
  std::string Pick(const std::vector<std::string>& choices) {
    return choices[random_() % choices.size()];
  }
  float AnyValue() {
    return std::ldexp(static_cast<float>(random_() % 2001) - 1000,
                      static_cast<int>(random_() % 60) - 30);
  }

  std::mt19937 random_;
  v1::Job job_;
  int version_ = kPreprocessingVersion;
  v1::Preprocessing found_;
};

TEST_F(TextReadersTest, Tables) {
  for (int trial = 0; trial < 1000; ++trial) {
    random_.seed(trial);
    const std::string delimiter = Pick({",", ";", "\t", "|", ", "});
    const std::string end = Pick({"\n", "\r\n", "\r", "\n\n", delimiter + "\n"});
    const std::string mark = delimiter[0] == ',' ? "." : Pick({".", ","});
    const int features = static_cast<int>(1 + random_() % 6);
    const auto label_at = static_cast<int>(random_() % (features + 1));
    std::string text = Sometimes() ? Pick({"Results of the survey\n", "Survey\n\nPage 1\n"}) : "";
    const auto add_row = [&](std::vector<std::string> cells, const std::string& label) {
      cells.insert(cells.begin() + label_at, label);
      for (std::string& cell : cells) cell = Sometimes() ? absl::StrCat("\"", cell, "\"") : cell;
      absl::StrAppend(&text, absl::StrJoin(cells, delimiter), end);
    };
    std::vector<std::string> cells(features);
    for (int i = 0; i < features; ++i) cells[i] = absl::StrCat(Pick({"x", "size of "}), i);
    add_row(cells, Pick({"label", "LABEL", "Target"}));
    std::vector<float> values;
    std::vector<float> labels;
    for (size_t row = 0, rows = 2 + random_() % 150; row < rows; ++row) {
      for (std::string& cell : cells) {
        values.push_back(values.empty() ? 0.5F : AnyValue());
        cell = absl::StrReplaceAll(fmt::format("{}", double{values.back()}), {{".", mark}});
      }
      labels.push_back(static_cast<float>(row % 2));
      add_row(cells, row % 2 == 0 ? "n" : "y");
    }
    const absl::StatusOr<Part> part = Read<Table>(text, features);
    ASSERT_OK(part.status()) << text;
    ASSERT_EQ(Values(std::get<Array>(part->features)), values) << text;
    ASSERT_EQ(Values(part->labels), labels) << text;
  }
}

TEST_F(TextReadersTest, AHeaderOfNumbersMustBeConfirmed) {
  job_.mutable_data()->add_label("-1");
  const std::string text = "0,1,2\n5,6,0\n7,8,1\n";
  EXPECT_THAT(Read<Table>(text, 2), IsBadInput("row 1: may be data, or a header"));
  EXPECT_THAT(Read<Table>("5\n5,6,0\n7,8,1\n", 2), IsBadInput("file: "));
  // A first row with gaps is data. Each such column gets an indicator.
  EXPECT_EQ(ValueOf(Read<Table>("NA,6,0\n7,8,1\n", 3)).rows(), 2);
  for (const char* top : {",,,u", "NA,NaN,?,u", "#N/A,<NA>,#N/A,u"}) {
    EXPECT_EQ(ValueOf(Read<Table>(absl::StrCat(top, "\n5,6,7,u\n7,8,9,v"), 6)).rows(), 3) << top;
  }
  EXPECT_EQ(ValueOf(Read<Table>(",,,1\n5,6,7,0\n7,8,9,1", 6)).rows(), 3);
  EXPECT_EQ(ValueOf(Read<Table>("a,b,c\n5,6,0,\n7,8,1,\n7,8,1,", 2)).rows(), 3);
  EXPECT_THAT(found_.columns(), ElementsAre("a", "b"));
  job_.mutable_data()->set_header(true);
  EXPECT_EQ(ValueOf(Read<Table>(text, 2)).rows(), 2);
}

TEST_F(TextReadersTest, ALabelsNameShowsAHeaderOfNumbers) {
  EXPECT_EQ(ValueOf(Read<Table>("0,1,label\n5,6,0\n7,8,1", 2)).rows(), 2);
  EXPECT_EQ(ValueOf(Read<Table>("0,1,label\n0,1,u\n1,0,v", 2)).rows(), 2);
  job_.mutable_data()->add_label("kind");
  EXPECT_EQ(ValueOf(Read<Table>("400,410,kind\n5,6,TRUE\n7,8,False\n7,8,true", 2)).rows(), 3);
  EXPECT_THAT(found_.classes(), ElementsAre("false", "true"));
}

TEST_F(TextReadersTest, SodiumIsNoGap) {
  job_.mutable_data()->add_label("-1");
  ASSERT_OK(Read<Table>("Na,Mg,kind\n5,6,0\n7,8,1", 2).status());
  EXPECT_THAT(found_.columns(), ElementsAre("Na", "Mg"));
}

TEST_F(TextReadersTest, TheOldRulesKnowNoAppendedIndexAndNoGapInAHeader) {
  version_ = 0;
  ASSERT_OK(Read<Table>("a,label,__index_level_0__\n5,0,3\n7,1,9", 2).status());
  EXPECT_THAT(found_.columns(), ElementsAre("a", "__index_level_0__"));
  job_.mutable_data()->add_label("-1");
  ASSERT_OK(Read<Table>("a,#N/A,__index_level_0__\n5,3,0\n7,9,1", 2).status());
  EXPECT_THAT(found_.columns(), ElementsAre("a", "#N/A"));
  EXPECT_THAT(found_.label_columns(), ElementsAre("__index_level_0__"));
}

TEST_F(TextReadersTest, NaIsAClassByTheCountThatFindsTheClasses) {
  EXPECT_EQ(ValueOf(Read<Table>("x,y\n0,1\n0,+1\n0,NA", 1)).rows(), 3);
  EXPECT_THAT(found_.classes(), ElementsAre("1", "NA"));
  EXPECT_EQ(ValueOf(Read<Table>("x,y\n0,caf\u00e9\n0,cafe\u0301\n0,NA", 1)).rows(), 2);
}

TEST_F(TextReadersTest, TimesOfDayAreNotSparseRows) {
  EXPECT_FALSE(LooksLikeLibsvm("time\ta\tlabel\n10:30\t1\t0\n"));
  EXPECT_TRUE(LooksLikeLibsvm("# note\n1\n1 10:30\n"));
}

TEST_F(TextReadersTest, NumbersAsNamesAreInTheirOrder) {
  EXPECT_THAT(Values(ValueOf(Read<Table>("x,y\n0,10\n0,9.0\n0,9", 1)).labels),
              ElementsAre(1, 0, 0));
  EXPECT_THAT(found_.classes(), ElementsAre("9", "10"));
  EXPECT_THAT(Values(ValueOf(Read<Table>("x,y\n0,1\n0,2", 1)).labels), ElementsAre(0, 1));
}

TEST_F(TextReadersTest, SparseRows) {
  constexpr int kFeatures = 12;
  for (int trial = 0; trial < 300; ++trial) {
    random_.seed(trial);
    const int first = trial % 2;
    job_.mutable_data()->set_first_index(first);
    std::vector<float> values;
    std::string text;
    for (size_t rows = 1 + random_() % 20; rows > 0; --rows) {
      std::vector<std::string> words;
      for (int i = 0; i < kFeatures; ++i) {
        values.push_back(Sometimes() ? AnyValue() : 0);
        if (values.back() != 0)
          words.push_back(fmt::format("{}:{}", i + first, double{values.back()}));
      }
      std::ranges::shuffle(words, random_);
      absl::StrAppend(&text, "1 ", absl::StrJoin(words, Pick({" ", "\t", "  "})),
                      Pick({"\n", " \r\n", " # 1:1\n\n"}));
    }
    const auto rows = std::get<SparseRows>(ValueOf(Read<Libsvm>(text, kFeatures)).features);
    std::vector<float> actual(rows.rows() * kFeatures);
    for (int64_t row = 0; row < rows.rows(); ++row) {
      for (const SparseEntry entry : rows.Row(row))
        actual.at(row * kFeatures + entry.index - rows.first_index) = entry.value;
    }
    ASSERT_EQ(actual, values) << text;
  }
}

TEST_F(TextReadersTest, SparseRowsThatAreWrongAreNamed) {
  EXPECT_THAT(Read<Libsvm>("1 1:1\n0 2:1 2:3", 4),
              IsBadInput("file: row 2: feature 2 comes twice"));
  EXPECT_THAT(Read<Libsvm>("1 0:1\n0 4:1", 4),
              IsBadInput("row 2: feature 4 is outside the model's 0 to 3"));
  EXPECT_THAT(Read<Libsvm>("1 4:1\n0 0:1", 4), IsBadInput("data.first_index: 0"));
  EXPECT_THAT(Read<Libsvm>("1 1:nan", 4), IsBadInput("'1:nan' is not INDEX:VALUE"));
  EXPECT_THAT(Read<Libsvm>("1,0 1:1", 4), IsBadInput("starts with '1,0', not a label"));
}

}  // namespace
}  // namespace accrual
