#include "data/table/table_encodings.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/faults.h"

namespace accrual {
namespace {

using Kind = FeatureColumn::Kind;

void Encode(const TablePass& pass, size_t feature, Reading& reading, absl::Status& faults) {
  const FeatureColumn& column = pass.columns()[feature];
  if (column.kind() == Kind::kNumber && column.gaps() == 0) return;
  if (column.gaps() == pass.rows()) {
    AddFault(BadInput(pass.Describe(feature), " is empty in every row; list it in data.ignore"),
             faults);
  }
  if (column.categories().size() > FeatureColumn::kMaxOneHot) {
    AddFault(BadInput(pass.Describe(feature), " has over ", FeatureColumn::kMaxOneHot,
                      " different values, such as ", Quoted(column.categories().back()),
                      ", which are too many for one-hot inputs; list it in data.ignore, or start ",
                      "the model with a layer such as `embedding: {dim: 16}`"),
             faults);
  }
  v1::ColumnEncoding& encoding = *reading.preprocessing.add_encodings();
  const size_t place = pass.layout().features[feature];
  encoding.set_index(static_cast<int>(feature));
  encoding.set_name(pass.layout().names.empty() ? absl::StrCat(place + 1)
                                                : pass.layout().names[place]);
  if (column.kind() == Kind::kNumber) return;
  encoding.set_kind(column.kind() == Kind::kOneHot ? v1::ColumnEncoding::ONE_HOT
                                                   : v1::ColumnEncoding::EMBEDDED);
  // So that the order of the rows has no part in the model's shape.
  std::vector<std::string> categories = column.categories();
  std::ranges::sort(categories);
  std::ranges::stable_sort(categories, {}, ParseNumber);
  encoding.mutable_categories()->Assign(categories.begin(), categories.end());
}

}  // namespace

absl::Status LearnEncodings(const TablePass& pass, Reading& reading) {
  absl::Status faults;
  reading.preprocessing.clear_encodings();
  for (size_t i = 0; i < pass.columns().size(); ++i) Encode(pass, i, reading, faults);
  return faults;
}

// Such a column keeps its place in the input, so model.input need not change.
absl::Status LeaveOutCountingColumns(const TablePass& pass, Reading& reading) {
  absl::Status faults;
  v1::Preprocessing& found = reading.preprocessing;
  const bool has_input = !reading.job.model().input().empty();
  for (size_t i = 0; i < pass.columns().size(); ++i) {
    const std::optional<CountingColumn>& count = pass.columns()[i].count();
    const size_t column = pass.layout().features[i];
    if (!count || std::ranges::count(pass.layout().kept, column) > 0) continue;
    if (!count->Counts()) continue;
    // In a regression, consecutive numbers may be a real feature, such as a year.
    const bool is_measure = reading.job.loss() == v1::Job::MSE && !count->starts_at_0_or_1();
    if (!count->has_id_name() && is_measure) continue;
    const std::string_view fault = " only numbers the rows, which can give their labels away";
    if (!count->has_id_name() || reading.input().size() > 1 ||
        found.counting_columns_size() + 1 == std::ssize(pass.columns())) {
      AddFault(BadInput(pass.Describe(i), fault, "; list it in data.ignore",
                        has_input ? " and make model.input one smaller" : "",
                        ", or list it in data.keep to train on it"),
               faults);
      continue;
    }
    WarnOfData(pass.layout().Describe(column), fault,
               ", so it is left out, and the model sees 0 in ",
               "its place; list it in data.keep to train on it");
    found.add_counting_columns(pass.layout().names[column]);
  }
  return faults;
}

absl::Status CheckInputCount(const Reading& reading) {
  const v1::Preprocessing& found = reading.preprocessing;
  const int64_t count = InputCount(found);
  // A graph with an embedding takes its input from the columns, whatever the job says.
  const auto& given = reading.job.model().input();
  const bool embeds = HasEmbedding(reading.job);
  const Shape input = embeds && !given.empty() ? ToShape(given) : reading.input();
  if (embeds ? input == Shape{count} : ElementCount(input) == count) return absl::OkStatus();
  return BadInput(
      "has ", found.fill_size(), " feature column(s)",
      found.columns().empty() ? "" : absl::StrCat(" (", QuotedList(found.columns()), ")"),
      found.encodings().empty()
          ? ""
          : absl::StrCat(", whose categories and gaps make ", count, " inputs"),
      embeds ? " beside those of the embedding" : "", ", but model.input is ", FormatShape(input),
      "; change that or leave it out, or list columns in data.ignore");
}

}  // namespace accrual
