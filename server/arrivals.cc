#include "server/arrivals.h"

#include <cmath>

#include "kernels/cpu/vector_math.h"
#include "server/roster.h"

namespace accrual {

absl::Status Arrivals::AddTrailer(const Grant& grant, const v1::Trailer& trailer, Floats part,
                                  bool known_finite, std::string outputs) {
  const bool failed = trailer.non_finite() || !std::isfinite(trailer.loss() + trailer.correct());
  if (part ? grant.kind != v1::Lease::TRAIN : grant.kind == v1::Lease::TRAIN && !failed) {
    return Violation("a training lease needs a contribution, and a validation takes none");
  }
  const bool non_finite = failed || (!known_finite && !AllFinite(part.data(), part.size()));
  Arrival& arrival = by_lease_[grant.id];
  if (!arrival.shards.contains(0)) {
    arrival.trailer = trailer;
    arrival.part = std::move(part);
    arrival.outputs = std::move(outputs);
  }
  return Count(grant, 0, non_finite);
}

absl::Status Arrivals::AddStaged(const Grant& grant, int shard, bool non_finite) {
  if (grant.kind != v1::Lease::TRAIN) return Violation("a validation takes no contribution");
  return Count(grant, shard, non_finite);
}

absl::Status Arrivals::Count(const Grant& grant, int shard, bool non_finite) {
  Arrival& arrival = by_lease_[grant.id];
  arrival.worker = grant.worker;
  arrival.lease = grant.id;
  if (arrival.whole || !arrival.shards.insert(shard).second) {
    return Violation("it answered a lease twice");
  }
  arrival.non_finite |= non_finite;
  // A trailer without chunks goes to shard 0 alone.
  arrival.whole = std::ssize(arrival.shards) == shards_ || (shard == 0 && !arrival.part);
  if (arrival.whole) whole_.push_back(grant.id);
  return absl::OkStatus();
}

std::optional<Arrival> Arrivals::Pop() {
  if (whole_.empty()) return std::nullopt;
  const int64_t lease = whole_.front();
  whole_.pop_front();
  return std::move(by_lease_.extract(lease).mapped());
}

void Arrivals::Forget(WorkerId worker) {
  std::erase_if(by_lease_, [&](const auto& entry) { return entry.second.worker == worker; });
  std::erase_if(whole_, [&](int64_t lease) { return !by_lease_.contains(lease); });
}

}  // namespace accrual
