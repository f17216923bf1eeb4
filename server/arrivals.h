#pragma once

#include <absl/status/status.h>

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/floats.h"
#include "server/scheduler.h"

namespace accrual {

// The answer to a lease, as far as the shards have received it.
struct Arrival {
  WorkerId worker = 0;
  int64_t lease = 0;
  v1::Trailer trailer = {};
  Floats part = {};           // Shard 0's.
  std::string outputs = {};   // Of a validation.
  std::set<int> shards = {};  // That have received theirs.
  bool non_finite = false;
  bool whole = false;
};

// Holds answers back until every shard has its part, and then gives them one order.
class Arrivals {
 public:
  explicit Arrivals(int shards) : shards_(shards) {}

  // Both return a fault of the worker's.
  absl::Status AddTrailer(const Grant& grant, const v1::Trailer& trailer, Floats part,
                          bool known_finite, std::string outputs);
  absl::Status AddStaged(const Grant& grant, int shard, bool non_finite);

  std::optional<Arrival> Pop();
  void Forget(WorkerId worker);

 private:
  absl::Status Count(const Grant& grant, int shard, bool non_finite);

  const int shards_;
  std::map<int64_t, Arrival> by_lease_;
  std::deque<int64_t> whole_;
};

}  // namespace accrual
