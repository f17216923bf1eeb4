#include "server/verify/findings.h"

#include <algorithm>

namespace accrual {

void Findings::Check(const std::string& name, std::string_view version,
                     absl::FunctionRef<absl::Status()> check) {
  const std::pair key(name, std::string(version));
  if (first_ != nullptr) {
    const auto before = first_->faults_.find(key);
    if (before == first_->faults_.end() || before->second.empty()) return;
  }
  const auto [fault, is_new] = faults_.try_emplace(key);
  if (!is_new) return;
  const absl::Status status = check();
  if (!absl::IsDataLoss(status)) return refusal_.Update(status);
  fault->second =
      disk_.Has(name) ? std::string(status.message()) : disk_.PathOf(name) + " is missing";
}

void Findings::Expect(const std::string& name) {
  if (!disk_.Has(name)) Check(name, "", [] { return absl::DataLossError(""); });
}

std::vector<std::string> Findings::Damage() const {
  std::vector<std::string> lines;
  for (const auto& [key, fault] : faults_) {
    if (!fault.empty() && std::ranges::find(lines, fault) == lines.end()) lines.push_back(fault);
  }
  return lines;
}

}  // namespace accrual
