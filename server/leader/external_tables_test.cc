#include "server/leader/external_tables.h"

#include "common/base/testing.h"
#include "common/job/job.h"

namespace accrual {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class ExternalTablesTest : public testing::Test {
 protected:
  ExternalTablesTest() {
    v1::Parameter& tensor = *ready_.add_tensors();
    tensor.set_name("emb.weight");
    tensor.add_shape(10);
    tensor.add_shape(4);
    table().set_name("emb");
    table().set_dim(4);
    *table().mutable_tensor() = tensor;
  }

  v1::Table& table() {
    return ready_.tables().empty() ? *ready_.add_tables() : *ready_.mutable_tables(0);
  }

  absl::StatusOr<WorkerLayout> Under(const std::string& keys, const v1::Graph* stored = nullptr) {
    return LayOutWorker(ready_, ValueOf(ParseJob("model: external\n" + keys, "job", {})).job,
                        stored);
  }

  static constexpr const char* kSgd = "optimizer: {type: sgd, lr: 0.1}\n";
  static constexpr const char* kMomentum = "optimizer: {type: sgd, momentum: 0.5}\n";
  v1::Ready ready_;
};

TEST_F(ExternalTablesTest, ATensorIsATableWhereTheRuleIsTheSame) {
  const v1::Graph graph = ValueOf(Under(kSgd)).graph;
  EXPECT_EQ(graph.tables_size(), 1);
  EXPECT_EQ(graph.parameters_size(), 0);
  EXPECT_EQ(graph.size(), 64);
  for (const auto& [keys, reason] : std::map<std::string, std::string>{
           {kMomentum, "momentum"},
           {"optimizer: {type: adagrad, weight_decay: 0.1}", "weight decay"},
           {"optimizer: {type: adam}", "none of"},
           {std::string(kSgd) + "ema: {decay: 0.9}", "ema"},
           {std::string(kSgd) + "training: {push_every: 2}", "local steps"}}) {
    const WorkerLayout dense = ValueOf(Under(keys));
    EXPECT_EQ(dense.graph.parameters_size(), 1);
    EXPECT_THAT(dense.notes, ElementsAre(HasSubstr(reason)));
  }
}

TEST_F(ExternalTablesTest, AStoredLayoutStays) {
  const v1::Graph sparse = ValueOf(Under(kSgd)).graph;
  const v1::Graph dense = ValueOf(Under(kMomentum)).graph;
  EXPECT_EQ(ValueOf(Under(kSgd, &dense)).graph.tables_size(), 0);
  EXPECT_THAT(ValueOf(Under(kMomentum, &sparse)).notes, ElementsAre(HasSubstr("stays a table")));
}

TEST_F(ExternalTablesTest, OddTablesAreRefusedByName) {
  ready_.clear_tensors();
  table().clear_tensor();
  const v1::Graph run = ValueOf(Under(kSgd)).graph;
  table().mutable_settings()->set_min_count(2);
  const v1::Graph other = ValueOf(Under(kSgd)).graph;
  EXPECT_THAT(CheckWorkerTables(other, run, true), IsBadInput("emb has min_count 2 here and 1"));
  EXPECT_OK(CheckWorkerTables(other, run, false));
  EXPECT_THAT(CheckWorkerTables({}, run, false), IsBadInput("emb is a table only there"));
  table().mutable_settings()->set_evict_after_rounds(0);
  EXPECT_THAT(Under(kSgd), IsBadInput("evict_after_rounds"));
  table().set_name("");
  EXPECT_THAT(Under(kSgd), IsBadInput("is empty"));
}

}  // namespace
}  // namespace accrual
