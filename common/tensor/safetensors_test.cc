#include "common/tensor/safetensors.h"

#include <absl/strings/str_replace.h>
#include <google/protobuf/text_format.h>

#include "common/base/memory_disk.h"
#include "common/base/testing.h"

namespace accrual {
namespace {

v1::Graph ParseGraph(const std::string& text) {
  v1::Graph graph;
  ABSL_CHECK(google::protobuf::TextFormat::ParseFromString(text, &graph));
  return graph;
}

class SafetensorsTest : public testing::Test {
 protected:
  void SetUp() override {
    std::ranges::copy(std::vector<float>{1, 2, 3, 4, 0, 0, 5, 6}, weights_.data());
    ASSERT_OK(SaveWeights(disk_, "model", graph_, weights_));
  }

  const v1::Graph graph_ = ParseGraph(R"(size: 8 parameters {name: "w" shape: [2, 2]}
                                         parameters {name: "b" shape: 2 offset: 6})");
  const HostBuffer weights_ = HostBuffer::Allocate(8);
  MemoryDisk disk_;
  std::string& file_ = disk_.files["model"];
};

TEST_F(SafetensorsTest, ReadsBack) {
  EXPECT_TRUE(
      std::ranges::equal(ValueOf(LoadWeights(disk_, "model", graph_)).span(), weights_.span()));
}

TEST_F(SafetensorsTest, ListsEveryDifference) {
  const v1::Graph other = ParseGraph(R"(size: 8 parameters {name: "w" shape: 4}
                                        parameters {name: "c" shape: 2 offset: 6})");
  EXPECT_THAT(LoadWeights(disk_, "model", other),
              IsBadInput("w has shape [2, 2] where the model has [4]; c is missing; b is not in"));
}

TEST_F(SafetensorsTest, RefusesEveryTruncation) {
  while (!file_.empty()) {
    file_.pop_back();
    EXPECT_THAT(LoadWeights(disk_, "model", graph_), IsBadInput("truncated"));
    EXPECT_TRUE(absl::IsDataLoss(CheckWeightsFile(file_).status()));
  }
}

TEST_F(SafetensorsTest, EveryFlippedBitShows) {
  EXPECT_TRUE(ValueOf(CheckWeightsFile(file_)).has_hash);
  for (size_t bit = 0; bit < 8 * file_.size(); ++bit) {
    std::string damaged = file_;
    damaged[bit / 8] = static_cast<char>(damaged[bit / 8] ^ (1 << (bit % 8)));
    EXPECT_TRUE(absl::IsDataLoss(CheckWeightsFile(damaged).status())) << bit;
  }
  file_[file_.size() - 3] ^= 1;
  EXPECT_THAT(LoadWeights(disk_, "model", graph_), IsBadInput("does not match its hash"));
}

TEST_F(SafetensorsTest, AHashThatAnotherProgramCarriedOverCountsAsNone) {
  ASSERT_EQ(
      absl::StrReplaceAll(
          {{R"("data_offsets":[0,16],"dtype":"F32")", R"("dtype":"F32","data_offsets":[0,16])"},
           {R"("data_offsets":[16,24],"dtype":"F32")", R"("dtype":"F32","data_offsets":[16,24])"}},
          &file_),
      2);
  EXPECT_FALSE(ValueOf(CheckWeightsFile(file_)).has_hash);
  EXPECT_OK(LoadWeights(disk_, "model", graph_).status());
}

}  // namespace
}  // namespace accrual
