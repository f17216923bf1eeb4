#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/status/statusor.h>

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "data/array/array.h"
#include "data/reading.h"

namespace accrual {

// Checks an array of labels against the model, and turns one-hot rows, and numbers that are the
// classes' names, into class numbers.
absl::StatusOr<Array> CheckLabels(const Array& labels, Reading& reading);

// Checks that float32, the type of the model's output, can tell a regression's targets apart.
class TargetDigits {
 public:
  explicit TargetDigits(const Reading& reading);

  bool wanted() const { return !targets_.empty(); }
  // For each row's targets in turn.
  void Note(double value);
  absl::Status Check() const;

 private:
  struct Target {
    double least = std::numeric_limits<double>::infinity();
    double most = -std::numeric_limits<double>::infinity();
    double error = 0;
  };

  std::vector<Target> targets_;
  size_t next_ = 0;
};

// Turns labels that come as text into targets. In training data, it finds the classes' names.
class LabelCollector {
 public:
  // With `positions`, a number may also be its class's position, unless a name could be taken for
  // another's.
  explicit LabelCollector(Reading& reading, bool positions = false);

  // `number` is the text's value, if it is a number and not a name.
  absl::Status Add(std::string_view text, std::optional<double> number);
  absl::StatusOr<Array> Finish() &&;
  // While the classes are still to be found, labels are one class if this is the same.
  std::string ClassName(std::string_view text, std::optional<double> number) const;

 private:
  bool IsTarget(double number) const;
  bool IsNewCode(std::string_view text, double number) const;
  absl::StatusOr<float> ClassOf(std::string_view text, std::optional<double> number);
  std::optional<int> Find(std::string_view text, std::optional<double> number) const;
  bool AreClassNumbers(const std::vector<std::string>& names) const;
  absl::StatusOr<Bytes> NumberTheNames(const Bytes& provisional);
  absl::Status WrongCount(const std::vector<std::string>& names) const;

  Reading& reading_;
  const int64_t classes_;
  const bool open_;  // New names may still come.
  bool numbers_are_classes_ = true;
  bool all_numbers_ = true;
  std::vector<std::string> names_;
  absl::flat_hash_map<std::string, int> indices_;
  // The same by other spellings, with -1 for one that fits several names.
  absl::flat_hash_map<std::string, int> aliases_;
  TargetDigits digits_;
  // While `open_`, name i is stored as -1 - i.
  Spool targets_;
};

}  // namespace accrual
