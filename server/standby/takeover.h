#pragma once

#include <memory>

#include "proto/checkpoint.pb.h"
#include "server/shard/shard.h"
#include "server/standby/terms.h"

namespace accrual {

// What a server has when it becomes a shard's primary.
struct Takeover {
  // Of a server that no other has to find, in a folder without terms.
  static Takeover Alone(const Runtime& runtime, int shard) {
    return {std::make_shared<Terms>(runtime, shard, v1::Term())};
  }

  std::shared_ptr<Terms> terms;  // It holds the newest, unless the shard has none.
  // The rest only if it was a standby that had caught up.
  std::unique_ptr<Shard> shard = {};
  // Of shard 0: the record of the shard's version, and that of its held updates.
  v1::Record record = {};
  v1::Record held_record = {};
  v1::Leaders leaders = {};  // Of the others.
};

}  // namespace accrual
