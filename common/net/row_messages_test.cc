#include "common/net/row_messages.h"

#include <gmock/gmock.h>

#include <numeric>

#include "proto/wire.pb.h"

namespace accrual {
namespace {

TEST(RowMessagesTest, EveryShardGetsItsRowsInMessagesThatFit) {
  std::vector<int64_t> keys(100'000);
  std::iota(keys.begin(), keys.end(), 0);
  RowSet rows = {{0, {Lookup(keys).ids(), HostBuffer::Allocate(keys.size() * 33)}}, {4, {}}};
  std::iota(rows[0].values.span().begin(), rows[0].values.span().end(), 0.0F);
  RowList joined{{}, HostBuffer::Allocate(rows[0].values.size())};
  for (int shard = 0; shard < 3; ++shard) {
    RowAssembler assembler;
    HostBuffer lent;
    int messages = 0;
    ForEachRowMessage(rows, Buckets().Part(shard, 3), [&](const std::vector<RowSlice>& slices) {
      v1::ClientMessage message;
      for (const RowSlice& slice : slices) *message.add_rows() = slice.ToMessage(true);
      EXPECT_LE(message.ByteSizeLong(), kMaxRowMessageBytes);
      ++messages;
      if (messages == 2) {  // One message's values are lent.
        lent = slices.front().values;
        message.mutable_rows(0)->clear_values();
        message.mutable_rows(0)->set_lent(std::ssize(lent.span()));
      }
      for (const v1::Rows& piece : message.rows()) EXPECT_TRUE(assembler.Add(piece, lent).ok());
    });
    EXPECT_EQ(messages, 3);
    const RowSet part = assembler.Take();
    EXPECT_TRUE(part.contains(4)) << "a table that was used counts even with no rows";
    std::ranges::copy(part.at(0).values.span(), joined.values.data() + joined.ids.size() * 33);
    std::ranges::copy(part.at(0).ids, std::back_inserter(joined.ids));
  }
  EXPECT_EQ(joined.ids, rows[0].ids);
  EXPECT_TRUE(joined.values.bytes() == rows[0].values.bytes());
}

TEST(RowMessagesTest, WrongSizesAreRefused) {
  v1::Rows rows;
  rows.set_ids("123");
  HostBuffer lent = HostBuffer::Allocate(2);
  EXPECT_FALSE(RowAssembler().Add(rows, lent).ok());
  rows.clear_ids();
  for (const int count : {3, -1}) {
    rows.set_lent(count);
    EXPECT_FALSE(RowAssembler().Add(rows, lent).ok());
  }
}

}  // namespace
}  // namespace accrual
