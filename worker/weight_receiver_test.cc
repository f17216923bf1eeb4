#include "worker/weight_receiver.h"

#include "common/testing.h"
#include "kernels/cpu/cpu_device.h"

namespace accrual {
namespace {

using testing::ElementsAre;

// Shards of 1, 0 and 2 elements.
class WeightReceiverTest : public testing::Test {
 protected:
  static std::vector<v1::Shard> MakeShards() {
    std::vector<v1::Shard> shards(3);
    shards[0].set_end(1);
    for (const int i : {1, 2}) {
      shards[i].set_begin(1);
      shards[i].set_end(2 * i - 1);
    }
    return shards;
  }

  absl::Status Add(int shard, float value) {
    v1::Chunk chunk;
    CutChunk(Floats::Filled(std::array{1, 0, 2}[shard], value), 0, chunk);
    return receiver_.Add(shard, chunk);
  }

  const std::unique_ptr<Device> cpu_ = MakeCpuDevice(1);
  WeightReceiver receiver_{MakeShards(), *cpu_};
};

TEST_F(WeightReceiverTest, AShardMayBeVersionsAhead) {
  for (const float value : {1.0F, 2.0F}) ASSERT_OK(Add(2, value));
  const std::shared_future<Floats> first = receiver_.Expect(5);
  ASSERT_OK(Add(0, 10));
  const std::shared_future<Floats> second = receiver_.Expect(9);
  ASSERT_OK(Add(0, 20));
  EXPECT_EQ(first.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  for (int i = 0; i < 2; ++i) ASSERT_OK(Add(1, 0));
  EXPECT_THAT(first.get().span(), ElementsAre(10, 1, 1));
  EXPECT_THAT(second.get().span(), ElementsAre(20, 2, 2));
  EXPECT_EQ(receiver_.Expect(9).get().data(), second.get().data());
}

TEST_F(WeightReceiverTest, PartOfAVersionIsNone) {
  EXPECT_FALSE(Add(0, 1).ok()) << "no lease";
  const std::shared_future<Floats> future = receiver_.Expect(0);
  ASSERT_OK(Add(0, 1));
  receiver_.Abandon();
  EXPECT_FALSE(future.get());
}

}  // namespace
}  // namespace accrual
