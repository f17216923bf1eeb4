#include "data/table/table_layout.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/base/encoding.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "data/faults.h"

namespace accrual {
namespace {

std::string Key(std::string_view name) { return absl::AsciiStrToLower(ComparableName(name)); }

class ColumnFinder {
 public:
  ColumnFinder(TableHead head, const Reading& reading)
      : reading_(reading), data_(reading.data()), layout_{std::move(head)} {
    for (size_t i = 0; i < layout_.names.size(); ++i) {
      columns_[Key(layout_.names[i])].push_back(i);
    }
    for (size_t i = 0; i < layout_.width; ++i) {
      if (!IsAppendedIndex(i)) own_.push_back(i);
    }
  }

  absl::StatusOr<TableLayout> Find() && {
    const v1::Preprocessing& known = reading_.preprocessing;
    if (!layout_.names.empty() && !known.columns().empty()) {
      RETURN_IF_ERROR(FindKnown(known.columns(), layout_.features));
      if (reading_.labelled()) RETURN_IF_ERROR(FindKnown(known.label_columns(), layout_.labels));
    } else {
      RETURN_IF_ERROR(reading_.labelled() ? FindForLabelledRows() : FindForPredictions());
    }
    return std::move(layout_);
  }

 private:
  // Empty if there is none.
  absl::StatusOr<std::optional<size_t>> ByName(std::string_view name) const {
    const auto found = columns_.find(Key(name));
    if (found == columns_.end()) return std::nullopt;
    std::vector<size_t> exact = found->second;
    if (exact.size() > 1) std::erase_if(exact, [&](size_t i) { return layout_.names[i] != name; });
    if (exact.size() == 1) return exact.front();
    return BadInput(layout_.Describe(found->second[0]), " and ", layout_.Describe(found->second[1]),
                    " have one name; rename one");
  }

  // By name, or by number from 1, or from -1 at the end.
  absl::StatusOr<std::optional<size_t>> ByKey(std::string_view key) const {
    ASSIGN_OR_RETURN(const std::optional<size_t> column, ByName(key));
    const auto width = static_cast<int64_t>(layout_.width);
    int64_t number = 0;
    if (column || !absl::SimpleAtoi(PlainNumber(key), &number)) return column;
    if (number == 0 || number > width || number < -std::ssize(own_)) return std::nullopt;
    if (number > 0) return number - 1;
    return own_[std::ssize(own_) + number];
  }

  absl::Status NoColumn(const std::vector<std::string_view>& names, std::string_view source) const {
    const std::string start =
        absl::StrCat("has no column ", QuotedList(names), ", which ", source, "; ");
    if (!layout_.names.empty())
      return BadInput(start, "its columns are ", QuotedList(layout_.names));
    return BadInput(start, "it seems to have no header, so name one of its ", layout_.width,
                    " columns by number, from 1 or from -1 at the end, or set `data.header: true`");
  }

  absl::Status FindLabels() {
    for (const std::string& key : data_.label()) {
      ASSIGN_OR_RETURN(const std::optional<size_t> column, ByKey(key));
      if (column) layout_.labels.push_back(*column);
      if (!column && reading_.labelled()) return NoColumn({key}, "data.label names");
    }
    if (!data_.label().empty()) return absl::OkStatus();
    for (const std::string_view name : kUsualLabels) {
      ASSIGN_OR_RETURN(const std::optional<size_t> column, ByName(name));
      if (column) layout_.labels.push_back(*column);
    }
    if (layout_.labels.size() == 1 || !reading_.labelled()) return absl::OkStatus();
    if (layout_.names.empty()) {
      return BadInput("seems to have no header; give the number of the label's column in ",
                      "data.label, from 1 or from -1 at the end");
    }
    return BadInput("it is not clear which column is the label; name one of ",
                    QuotedList(layout_.names), " in data.label");
  }

  absl::Status FindKnown(const google::protobuf::RepeatedPtrField<std::string>& names,
                         std::vector<size_t>& columns) const {
    std::vector<std::string_view> absent;
    for (const std::string& name : names) {
      if (std::ranges::count(reading_.preprocessing.counting_columns(), name) > 0) {
        columns.push_back(TableLayout::kLeftOut);
        continue;
      }
      ASSIGN_OR_RETURN(const std::optional<size_t> column, ByName(name));
      if (column) columns.push_back(*column);
      if (!column) absent.push_back(name);
    }
    return absent.empty() ? absl::OkStatus() : NoColumn(absent, "the first training file has");
  }

  // The columns that the job's list `key` names. Only training files must have them all.
  std::vector<size_t> FindListed(const google::protobuf::RepeatedPtrField<std::string>& list,
                                 std::string_view key, absl::Status& faults) const {
    std::vector<size_t> columns;
    std::vector<std::string_view> absent;
    for (const std::string& name : list) {
      const absl::StatusOr<std::optional<size_t>> found = ByKey(name);
      AddFault(found.status(), faults);
      if (const std::optional<size_t> column = found.value_or(std::nullopt)) {
        columns.push_back(*column);
      } else if (found.ok() && reading_.learns()) {
        absent.push_back(name);
      }
    }
    if (!absent.empty()) AddFault(NoColumn(absent, absl::StrCat(key, " names")), faults);
    return columns;
  }

  // What pandas and Dask add to a Parquet or Arrow file for each level of an unnamed index. The old
  // rules train on a column of such a name.
  bool IsAppendedIndex(size_t column) const {
    if (layout_.names.empty() || reading_.old_rules()) return false;
    const std::string& name = layout_.names[column];
    return (name.starts_with("__index_level_") && name.ends_with("__")) ||
           name == "__null_dask_index__";
  }

  bool IsRowIndex(size_t column) const {
    if (layout_.names.empty() || std::ranges::count(layout_.kept, column) > 0 ||
        std::ranges::count(layout_.categorical, column) > 0) {
      return false;
    }
    const std::string& name = layout_.names[column];
    return IsAppendedIndex(column) || (column == 0 && (name.empty() || name == "Unnamed: 0"));
  }

  absl::Status FindOtherFeatures() {
    absl::Status faults;
    std::vector<bool> taken(layout_.width);
    for (const size_t column : layout_.labels) taken[column] = true;
    for (const size_t column : FindListed(data_.ignore(), "data.ignore", faults))
      taken[column] = true;
    for (const auto& [list, key, columns] :
         {std::tuple{&data_.keep(), "data.keep", &layout_.kept},
          {&data_.categorical(), "data.categorical", &layout_.categorical}}) {
      for (const size_t column : FindListed(*list, key, faults)) {
        if (!taken[column]) {
          columns->push_back(column);
        } else if (reading_.learns()) {
          AddFault(BadInput(layout_.Describe(column), " is no feature; remove it from ", key),
                   faults);
        }
      }
    }
    RETURN_IF_ERROR(faults);
    for (size_t column = 0; column < layout_.width; ++column) {
      if (taken[column]) continue;
      if (IsRowIndex(column)) {
        WarnOfData("a table's ", column == 0 ? "first column" : layout_.Describe(column),
                   " has no name, and is left out as a row index");
        continue;
      }
      layout_.features.push_back(column);
      if (layout_.names.empty()) continue;
      if (layout_.names[column].empty()) {
        return BadInput(layout_.Describe(column),
                        " has no name; add one, or list it in data.ignore");
      }
      RETURN_IF_ERROR(ByName(layout_.names[column]).status());
    }
    return absl::OkStatus();
  }

  absl::Status FindForLabelledRows() {
    absl::Status faults = FindLabels();
    // Without the label, any further message would be about it too, except those about the lists.
    if (!faults.ok()) {
      FindListed(data_.ignore(), "data.ignore", faults);
      FindListed(data_.categorical(), "data.categorical", faults);
      return faults;
    }
    return FindOtherFeatures();
  }

  // Without names, only the width tells whether the labels and the ignored columns are there.
  absl::Status FindForPredictions() {
    const int64_t spare = std::ssize(own_) - reading_.column_count();
    if (spare <= 0) {
      layout_.features = own_;
      return absl::OkStatus();
    }
    if (spare > data_.ignore_size()) RETURN_IF_ERROR(FindLabels());
    RETURN_IF_ERROR(FindOtherFeatures());
    layout_.labels.swap(layout_.unused_labels);
    return absl::OkStatus();
  }

  const Reading& reading_;
  const v1::Data& data_;
  TableLayout layout_;
  absl::flat_hash_map<std::string, std::vector<size_t>> columns_;  // By Key.
  std::vector<size_t> own_;  // All columns but an appended index.
};

}  // namespace

std::vector<size_t> WidthsWithoutHeader(const Reading& reading) {
  const auto numbered = [](const auto& keys) -> size_t {
    return std::ranges::count_if(keys, [](const std::string& key) {
      int64_t number = 0;
      return absl::SimpleAtoi(PlainNumber(key), &number);
    });
  };
  const size_t features = reading.column_count();
  const size_t unlabelled = features + numbered(reading.data().ignore());
  const size_t whole = unlabelled + numbered(reading.data().label());
  if (reading.labelled()) return {whole};
  return {features, unlabelled, whole};
}

absl::StatusOr<TableLayout> FindLayout(TableHead head, const Reading& reading) {
  return ColumnFinder(std::move(head), reading).Find();
}

}  // namespace accrual
