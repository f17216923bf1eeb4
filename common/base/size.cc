#include "common/base/size.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include <cmath>

#include "common/base/status.h"

namespace accrual {

absl::StatusOr<size_t> ParseSize(std::string_view flag, const std::string& text) {
  const std::string upper = absl::AsciiStrToUpper(text);
  std::string_view number = absl::StripSuffix(absl::StripSuffix(upper, "B"), "I");
  const size_t unit =
      number.empty() ? std::string_view::npos : std::string_view("KMGT").find(number.back());
  if (unit != std::string_view::npos) number.remove_suffix(1);
  double value = 0;
  if (absl::SimpleAtod(number, &value)) {
    if (unit != std::string_view::npos) value = std::ldexp(value, 10 * static_cast<int>(unit + 1));
    if (value >= 1 && value < 1e18) return static_cast<size_t>(value);
  }
  return BadInput(flag, ": '", text, "' is not a size; write it as in 512M or 6G");
}

}  // namespace accrual
