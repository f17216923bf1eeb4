#include "common/job/columns.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>

namespace accrual {

std::vector<ColumnInputs> InputsOfColumns(const v1::Preprocessing& preprocessing) {
  std::vector<ColumnInputs> columns(
      std::max(preprocessing.fill_size(), preprocessing.columns_size()));
  for (const v1::ColumnEncoding& encoding : preprocessing.encodings()) {
    if (encoding.index() < 0 || encoding.index() >= std::ssize(columns)) continue;
    ColumnInputs& column = columns[encoding.index()];
    column.encoding = &encoding;
    column.count = column.is_number() ? 2 : encoding.categories_size();
  }
  for (size_t i = 1; i < columns.size(); ++i) {
    columns[i].first = columns[i - 1].first + columns[i - 1].count;
  }
  return columns;
}

int64_t InputCount(const v1::Preprocessing& preprocessing) {
  const std::vector<ColumnInputs> columns = InputsOfColumns(preprocessing);
  return columns.empty() ? 0 : columns.back().first + columns.back().count;
}

bool SameEncodings(const v1::Preprocessing& a, const v1::Preprocessing& b) {
  return std::ranges::equal(a.encodings(), b.encodings(),
                            google::protobuf::util::MessageDifferencer::Equals);
}

}  // namespace accrual
