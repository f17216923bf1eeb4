#pragma once

#include <absl/status/status.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "proto/wire.pb.h"

namespace accrual {

// Decides which workers may join. The first one's data and platform set the standard.
class Admission {
 public:
  explicit Admission(const v1::Job& job) : job_(job) {}

  absl::Status Admit(const v1::Ready& ready);

  // Why a repeat of the job could give other bytes; empty if it cannot.
  std::vector<std::string> InexactReasons() const;

 private:
  const v1::Job& job_;
  std::optional<v1::Ready> first_;
  std::set<std::string> platforms_;
};

}  // namespace accrual
