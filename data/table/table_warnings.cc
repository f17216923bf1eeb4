#include "data/table/table_warnings.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <map>

#include "common/base/encoding.h"

namespace accrual {
namespace {

// They are not merged, since codes such as "m" and "M" may well differ.
void WarnOfLookalikes(const std::string& column, const std::vector<std::string>& categories) {
  std::map<std::string, std::string_view> seen;
  for (const std::string& category : categories) {
    const std::string folded = FoldedName(category);
    const auto [first, is_new] = seen.emplace(absl::StripSuffix(folded, "."), category);
    if (is_new || first->first.empty()) continue;
    return WarnOfData(column, " has both ", Quoted(first->second), " and ", Quoted(category),
                      ", which are two categories; if they are one, spell it one way");
  }
}

}  // namespace

void WarnOfTable(const TablePass& pass, size_t file_count) {
  if (pass.unlabelled_rows() > 0) {
    WarnOfData(pass.name(), file_count > 1 ? " and the other files" : "", ": ",
               FormatCount(pass.unlabelled_rows()), " row(s) have no label, and are left out");
  }
  for (size_t i = 0; i < pass.columns().size(); ++i) {
    const FeatureColumn& column = pass.columns()[i];
    if (const std::string warning = column.Warning(); !warning.empty()) WarnOfData(warning);
    if (pass.learns() && !column.categories().empty())
      WarnOfLookalikes(pass.Describe(i), column.categories());
    const std::optional<CountingColumn>& count = column.count();
    if (!count || count->Counts() ||
        std::ranges::count(pass.layout().kept, pass.layout().features[i]) > 0)
      continue;
    if (!pass.IsTyped(i) && !count->names_things()) continue;
    WarnOfData(pass.Describe(i), pass.IsTyped(i) ? " is text" : " is named as an id is",
               ", but holds numbers, and is trained on as a quantity; list it in ",
               "data.categorical, or in data.keep if it is one");
  }
}

}  // namespace accrual
