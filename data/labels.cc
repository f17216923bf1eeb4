#include "data/labels.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "common/base/encoding.h"
#include "common/base/status.h"
#include "data/numbers.h"

namespace accrual {
namespace {

// So that 1, +1 and 1.0 are one label.
std::string NameOf(double number) { return fmt::format("{}", number + 0.0); }

bool IsExact(double number) { return std::abs(number) < 0x1p53; }

// Digits that their numeric value does not preserve: 007, or an id that is too long for a double.
bool IsCode(std::string_view text, double number) {
  if (text.starts_with('-')) text.remove_prefix(1);
  return std::ranges::all_of(text, absl::ascii_isdigit) &&
         ((text.size() > 1 && text.front() == '0') || !IsExact(number));
}

// As in the version 1.10, which is not 1.1.
bool EndsInZero(std::string_view text, double number) {
  return number != std::floor(number) && text.ends_with('0') &&
         text.find_first_not_of("0123456789.") == std::string_view::npos;
}

// Whether the numbers in an array of labels may be the names of classes.
bool MatchesByName(const Reading& reading) {
  const auto is_number = [](const std::string& name) { return ParseNumber(name).has_value(); };
  if (std::ranges::none_of(reading.preprocessing.classes(), is_number)) return false;
  if (!reading.old_rules()) return true;
  // Under the old rules, a run's own arrays hold positions, and so do all if it trained on some.
  const v1::Data::Source& train = reading.data().train();
  const auto holds_arrays = [](const std::string& path) {
    return absl::StrContainsIgnoreCase(path, ".npz") || absl::StrContainsIgnoreCase(path, ".bin");
  };
  return !reading.for_run &&
         (reading.data().classes().empty() ||
          (train.features().empty() && std::ranges::none_of(train.path(), holds_arrays)));
}

// The class of each column of one-hot rows. Folders named by numbers are not in the numbers' order.
std::vector<int> OneHotOrder(const Reading& reading) {
  std::vector<int> order(reading.classes());
  std::iota(order.begin(), order.end(), 0);
  if (!MatchesByName(reading) || !reading.data().classes().empty()) return order;
  const auto value = [&](int i) { return ParseNumber(reading.preprocessing.classes(i)); };
  if (std::ranges::all_of(order, [&](int i) { return value(i).has_value(); })) {
    std::ranges::stable_sort(order, {}, value);
  }
  return order;
}

Array TargetArray(Bytes bytes, int64_t width) {
  const int64_t rows = std::ssize(ValuesIn<float>(bytes)) / width;
  return {ElementType::kFloat32, false, {rows, width}, std::move(bytes)};
}

absl::StatusOr<Array> FromOneHot(const Array& labels, Reading& reading) {
  Spool classes(reading.budget);
  std::vector<float> values(reading.classes());
  const std::vector<int> order = OneHotOrder(reading);
  for (int64_t row = 0; row < labels.rows(); ++row) {
    labels.Read(row * std::ssize(values), values);
    const auto one = std::ranges::find(values, 1);
    if (one == values.end() || std::ranges::count(values, 0) != std::ssize(values) - 1) {
      return BadInput("row ", row, " (counting from 0) is not one-hot; cross_entropy takes one ",
                      "class for each row, and `loss: bce_with_logits` takes several");
    }
    classes.AppendValue(static_cast<float>(order[one - values.begin()]));
  }
  ASSIGN_OR_RETURN(Bytes bytes, std::move(classes).Finish());
  return TargetArray(std::move(bytes), 1);
}

absl::StatusOr<Array> FromNames(const Array& labels, Reading& reading) {
  LabelCollector collector(reading, /*positions=*/true);
  for (int64_t row = 0; row < labels.rows(); ++row) {
    const std::string text = labels.Text(row);
    if (const absl::Status status = collector.Add(text, ParseNumber(text)); !status.ok()) {
      return Annotate(status, absl::StrCat("row ", row, " (counting from 0)"));
    }
  }
  return std::move(collector).Finish();
}

absl::Status CheckDigits(const Array& labels, const Reading& reading) {
  TargetDigits digits(reading);
  if (!digits.wanted() || labels.type == ElementType::kFloat32 || ElementBytes(labels.type) < 4)
    return absl::OkStatus();
  std::vector<double> values(reading.target_count());
  for (int64_t row = 0; row < labels.rows(); ++row) {
    labels.ReadWide(row * std::ssize(values), values);
    for (const double value : values) digits.Note(value);
  }
  return digits.Check();
}

absl::Status CheckClassNumbers(const Array& labels, int64_t classes) {
  const std::string out_of_range =
      absl::StrCat("but the model's ", classes, " outputs are the classes 0 to ", classes - 1,
                   "; number the labels from 0, or raise the last layer's out_features");
  return CheckValues(labels, [&](float label) -> std::string_view {
    if (label != std::floor(label)) return "not a class number; for regression, use `loss: mse`";
    return label >= 0 && label < static_cast<float>(classes) ? std::string_view() : out_of_range;
  });
}

absl::Status CheckTargets(const Array& labels, const Reading& reading) {
  const Shape output = OutputShape(reading.graph);
  const Shape row = Squeeze(labels.row_shape());
  if (reading.job.loss() == v1::Job::CROSS_ENTROPY) {
    if (row.empty()) return CheckClassNumbers(labels, reading.classes());
    return BadInput("has shape ", FormatShape(labels.shape), ", but cross_entropy needs a class ",
                    "number for each row, or one-hot labels of the model's ", reading.classes(),
                    " classes");
  }
  if (row != Squeeze(output) && row != Squeeze({ElementCount(output)})) {
    return BadInput("its rows have shape ", FormatShape(labels.row_shape()), ", but the model's ",
                    "output has ", FormatShape(output), "; this loss needs a target for each ",
                    "output, and `loss: cross_entropy` takes class numbers");
  }
  if (reading.job.loss() == v1::Job::MSE) return CheckFinite(labels);
  return CheckValues(labels, [](float label) -> std::string_view {
    return label >= 0 && label <= 1 ? "" : "but bce_with_logits needs labels from 0 to 1";
  });
}

}  // namespace

absl::StatusOr<Array> CheckLabels(const Array& labels, Reading& reading) {
  if (reading.job.loss() == v1::Job::CROSS_ENTROPY &&
      Squeeze(labels.row_shape()) == Shape{reading.classes()}) {
    return FromOneHot(labels, reading);
  }
  if (Squeeze(labels.row_shape()).empty() && MatchesByName(reading))
    return FromNames(labels, reading);
  RETURN_IF_ERROR(CheckTargets(labels, reading));
  RETURN_IF_ERROR(CheckDigits(labels, reading));
  return labels;
}

TargetDigits::TargetDigits(const Reading& reading) {
  if (reading.learns() && !reading.old_rules() && reading.job.loss() == v1::Job::MSE) {
    targets_.resize(reading.target_count());
  }
}

void TargetDigits::Note(double value) {
  if (!wanted()) return;
  Target& target = targets_[next_++ % targets_.size()];
  target.least = std::min(target.least, value);
  target.most = std::max(target.most, value);
  target.error = std::max(target.error, std::abs(static_cast<float>(value) - value));
}

absl::Status TargetDigits::Check() const {
  for (const auto& [least, most, error] : targets_) {
    // Small numbers that differ only in their last digits are one number.
    if (most == least || error < 0.01 * std::max(most - least, 1.0)) continue;
    return BadInput("the labels from ", NameOf(least), " to ", NameOf(most), " lie too close for ",
                    "their size, as the model answers in float32; subtract ", NameOf(least),
                    " from them");
  }
  return absl::OkStatus();
}

LabelCollector::LabelCollector(Reading& reading, bool positions)
    : reading_(reading),
      classes_(reading.classes()),
      open_(reading.learns() && reading.preprocessing.classes().empty()),
      names_(reading.preprocessing.classes().begin(), reading.preprocessing.classes().end()),
      digits_(reading),
      targets_(reading.budget) {
  const bool old = reading.old_rules();
  for (int i = 0; i < std::ssize(names_); ++i) {
    const std::string& name = names_[i];
    indices_[name] = i;
    const std::optional<double> number = ParseNumber(name);
    if (!number || old || IsExact(*number) || !IsCode(name, *number)) {
      const auto [alias, is_new] =
          aliases_.try_emplace(number ? NameOf(*number) : ComparableName(name), i);
      if (!is_new && !old) alias->second = -1;
    }
    if (!number && ParseCell(name)) aliases_.try_emplace(absl::AsciiStrToLower(name), i);
    if (number && (!positions || (IsTarget(*number) && *number != i))) numbers_are_classes_ = false;
  }
}

absl::Status LabelCollector::Add(std::string_view text, std::optional<double> number) {
  all_numbers_ = all_numbers_ && number;
  if (classes_ > 0) {
    ASSIGN_OR_RETURN(const float target, ClassOf(text, number));
    targets_.AppendValue(target);
  } else if (number && IsTarget(*number)) {
    targets_.AppendValue(static_cast<float>(*number));
    digits_.Note(*number);
  } else {
    return BadInput("the label ", Quoted(text), " is not a number",
                    reading_.job.loss() == v1::Job::MSE ? "" : " from 0 to 1",
                    "; mend it, or for classes use `loss: cross_entropy`");
  }
  return absl::OkStatus();
}

absl::StatusOr<Array> LabelCollector::Finish() && {
  ASSIGN_OR_RETURN(Bytes targets, std::move(targets_).Finish());
  RETURN_IF_ERROR(digits_.Check());
  if (open_ && !names_.empty()) {
    ASSIGN_OR_RETURN(targets, NumberTheNames(targets));
  }
  return TargetArray(std::move(targets), reading_.target_count());
}

bool LabelCollector::IsTarget(double number) const {
  if (reading_.job.loss() == v1::Job::MSE) return true;
  if (reading_.job.loss() == v1::Job::BCE_WITH_LOGITS) return number >= 0 && number <= 1;
  return number >= 0 && number < static_cast<double>(classes_) && number == std::floor(number);
}

std::optional<int> LabelCollector::Find(std::string_view text, std::optional<double> number) const {
  const bool old = reading_.old_rules();
  // Its own spelling goes first, so that 01 and 1 can both be classes.
  auto found = indices_.find(number && old ? NameOf(*number) : DecodeName(text));
  if (found != indices_.end()) return found->second;
  found = aliases_.find(number ? NameOf(*number) : ComparableName(DecodeName(text)));
  if (found == aliases_.end() || found->second < 0) return std::nullopt;
  return found->second;
}

bool LabelCollector::IsNewCode(std::string_view text, double number) const {
  return open_ && !reading_.old_rules() &&
         (IsCode(text, number) || (!IsTarget(number) && EndsInZero(text, number)));
}

std::string LabelCollector::ClassName(std::string_view text, std::optional<double> number) const {
  return number && !IsNewCode(text, *number) ? NameOf(*number) : DecodeName(text);
}

absl::StatusOr<float> LabelCollector::ClassOf(std::string_view text, std::optional<double> number) {
  if (number && !IsNewCode(text, *number) && numbers_are_classes_ && IsTarget(*number))
    return static_cast<float>(*number);
  if (open_) {
    const std::string name = ClassName(text, number);
    const auto [entry, is_new] = indices_.try_emplace(name, names_.size());
    if (is_new) names_.push_back(name);
    if (std::ssize(names_) > classes_) return WrongCount(names_);
    return static_cast<float>(-1 - entry->second);
  }
  if (const std::optional<int> index = Find(text, number)) return static_cast<float>(*index);
  // A folder's name, for a model that was trained on class numbers.
  if (const auto value = ParseNumber(text); value && names_.empty() && IsTarget(*value)) {
    return static_cast<float>(*value);
  }
  return BadInput("the label ", Quoted(text), " is none of the classes ",
                  names_.empty() ? absl::StrCat("0 to ", classes_ - 1) : QuotedList(names_),
                  "; mend it, or list every class in data.classes");
}

// As 00, 01 and 07 are, where the data lacks the classes between.
bool LabelCollector::AreClassNumbers(const std::vector<std::string>& names) const {
  std::set<double> values;
  return all_numbers_ && std::ranges::all_of(names, [&](const std::string& name) {
           const double value = ParseNumber(name).value_or(-1);
           return IsTarget(value) && value == std::floor(value) && values.insert(value).second;
         });
}

// Once any label is a name, those that looked like class numbers are names too.
absl::StatusOr<Bytes> LabelCollector::NumberTheNames(const Bytes& provisional) {
  absl::flat_hash_map<float, std::string> seen;
  std::vector<std::string> names;
  for (const float value : ValuesIn<float>(provisional)) {
    if (seen.contains(value)) continue;
    names.push_back(seen[value] =
                        value < 0 ? names_[static_cast<size_t>(-1 - value)] : NameOf(value));
    if (std::ssize(names) > classes_) break;
  }
  std::ranges::sort(names);
  if (std::ssize(names) == classes_) {
    if (all_numbers_) std::ranges::stable_sort(names, {}, ParseNumber);
    for (int i = 0; i < classes_; ++i) indices_[names[i]] = i;
    reading_.preprocessing.mutable_classes()->Assign(names.begin(), names.end());
  } else if (AreClassNumbers(names)) {
    for (const std::string& name : names) {
      indices_[name] = static_cast<int>(ParseNumber(name).value_or(0));
    }
  } else {
    return WrongCount(names);
  }
  Spool targets(reading_.budget);
  for (const float value : ValuesIn<float>(provisional)) {
    targets.AppendValue(static_cast<float>(indices_[seen[value]]));
  }
  return std::move(targets).Finish();
}

absl::Status LabelCollector::WrongCount(const std::vector<std::string>& names) const {
  const bool more = std::ssize(names) > classes_;
  return BadInput("there are ", more ? "at least " : "", names.size(), " different labels (",
                  QuotedList(names), "), but the model has ", classes_, " classes; ",
                  more ? "mend the labels, or " : "list every class in data.classes, or ",
                  "give the last layer one output for each. For regression, use `loss: mse`");
}

}  // namespace accrual
