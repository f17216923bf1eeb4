#pragma once

#include <cstdint>
#include <vector>

namespace accrual {

// One thing for one rank to do. Each rank numbers its own buffers, from 0.
struct Instruction {
  enum class Kind : uint8_t {
    kBroadcast,  // Of the weights, from rank 0.
    kCompute,    // Assignment `other` of `lease`, into `buffer`.
    kAdd,        // Buffer `other` into `buffer`.
    kSend,       // `buffer` to rank `other`.
    kReceive,    // `buffer` from rank `other`.
    kPush,       // `buffer`, as the result of `lease`.
  };

  Kind kind;
  int buffer = 0;
  int other = 0;
  int lease = 0;
  int meeting = 0;  // Shared by the two sides of a transfer; 0 is the broadcast.
};

struct TeamPlan {
  std::vector<std::vector<Instruction>> programs;  // By rank.
  int meetings = 1;
};

// Spreads leases of these sizes over `ranks`, in runs of consecutive slots, and adds each up in
// the sum tree. A rank first does all that it can alone. Transfers come after that, in one order
// for all ranks, so nobody waits for somebody who waits for them.
TeamPlan PlanTeam(const std::vector<int>& lease_sizes, const std::vector<int>& ranks,
                  int team_size);

}  // namespace accrual
