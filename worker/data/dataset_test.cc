#include "worker/data/dataset.h"

#include "common/job.h"
#include "common/testing.h"
#include "worker/data/test_files.h"
#include "worker/model/graph_builder.h"

namespace accrual {
namespace {

using testing::ElementsAre;

absl::StatusOr<Dataset> Load(const std::string& features, const std::string& labels,
                             const std::vector<std::string>& overrides = {}) {
  const std::filesystem::path folder = TestFolder();
  WriteTestFile(folder / "x.npy", features);
  WriteTestFile(folder / "y.npy", labels);
  const JobFile file = ValueOf(ParseJob(kTestJob, folder / "job.yaml", overrides));
  return LoadSplit(file.job, ValueOf(BuildGraph(file)), "train", std::nullopt);
}

std::string TwoRows(const Shape& shape = {2, 4}) {
  return NpyFile(shape, {1, 2, 3, 4, 5, 6, 7, 8});
}

TEST(DatasetTest, ScalesEachChannel) {
  const Dataset dataset =
      ValueOf(Load(TwoRows(), NpyFile({2, 1}, {2, 0}),
                   {"model={input: [2, 1, 2], layers: [flatten, linear: {out_features: 3}]}",
                    "data.scale=2", "data.mean=[2, 4]", "data.std=0.5"}));
  std::vector<float> features(8);
  std::vector<float> targets(2);
  dataset.Gather(std::vector<uint32_t>{1, 0}, features.data(), targets.data());
  EXPECT_THAT(features, ElementsAre(16, 20, 20, 24, 0, 4, 4, 8));
  EXPECT_THAT(targets, ElementsAre(0, 2));
}

TEST(DatasetTest, TheFingerprintCoversContentAndNotThePlace) {
  const auto fingerprint = [](float label) {
    return ValueOf(Load(TwoRows(), NpyFile({2}, {0, label}))).Describe().fingerprint();
  };
  EXPECT_EQ(fingerprint(1), fingerprint(1));
  EXPECT_NE(fingerprint(1), fingerprint(2));
}

TEST(DatasetTest, RefusesDataThatDoesNotFit) {
  const std::string labels = NpyFile({2}, {0, 1});
  EXPECT_THAT(Load(TwoRows(), NpyFile({2}, {0, 3})),
              IsBadInput("y.npy: row 1 (counting from 0) holds 3, but the model's 3"));
  EXPECT_THAT(Load(TwoRows(), NpyFile({2}, {-1, 0})), IsBadInput("holds -1"));
  EXPECT_THAT(Load(TwoRows(), NpyFile({2}, {0.5, 0})), IsBadInput("not a class number"));
  EXPECT_THAT(Load(TwoRows(), NpyFile({2}, {NAN, 0})), IsBadInput("not a class number"));
  EXPECT_THAT(Load(TwoRows(), NpyFile({3}, {0, 1, 2})), IsBadInput("x.npy has 2 rows, but"));
  EXPECT_THAT(Load(TwoRows(), TwoRows()), IsBadInput("for one-hot labels"));
  EXPECT_THAT(Load(TwoRows(), labels, {"loss=mse"}), IsBadInput("needs a target for each output"));
  EXPECT_THAT(Load(TwoRows(), NpyFile({2, 3}, {0, 1, 0, 1, 2, 0}), {"loss=bce_with_logits"}),
              IsBadInput("labels from 0 to 1"));
  EXPECT_THAT(Load(TwoRows({4, 2}), labels),
              IsBadInput("rows have shape [2], but model.input is [4]"));
  EXPECT_THAT(Load(NpyFile({1, 4}, {0, INFINITY, 0, 0}), labels),
              IsBadInput("row 0 (counting from 0) holds inf"));
}

TEST(DatasetTest, RefusesChannelsLast) {
  EXPECT_THAT(Load(NpyFile({1, 2, 2, 3}, std::vector<float>(12)), NpyFile({1}, {0}),
                   {"model={input: [3, 2, 2], layers: [flatten, linear: {out_features: 3}]}"}),
              IsBadInput("put the channels first"));
}

}  // namespace
}  // namespace accrual
