#pragma once

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>
#include <spdlog/spdlog.h>

#include <functional>

#include "common/base/text.h"
#include "common/store/input_files.h"
#include "common/tensor/graph.h"
#include "common/tensor/shape.h"
#include "data/spool.h"
#include "proto/job.pb.h"
#include "proto/preprocessing.pb.h"

namespace accrual {

// What the readers of one data set's files share.
struct Reading {
  enum class Purpose : uint8_t { kTrain, kScore, kPredict };

  const v1::Job& job;
  const v1::Graph& graph;
  Purpose purpose;
  // Training data fills it in, and all other data follows it.
  v1::Preprocessing preprocessing = {};
  // Whether a run is to train or validate on it, and so needs its fingerprint.
  bool for_run = false;
  // Whether a table's features stay float64, since an offset is still to be subtracted.
  bool wide = false;
  // Whether these are the training rows once more, of which the user has heard already.
  bool again = false;
  SpoolBudget budget = {};
  // See Welcome.
  v1::Preprocessing trained_with = {};
  // Set if the model follows from a table's columns. `graph` is empty until this has been called.
  std::function<absl::Status(const v1::Preprocessing&)> on_columns = {};
  InputFiles files = {};

  const v1::Data& data() const { return job.data(); }
  // Whether the run began under version 0 of the rules, which it keeps.
  bool old_rules() const { return preprocessing.version() == 0; }
  bool learns() const { return purpose == Purpose::kTrain; }
  bool labelled() const { return purpose != Purpose::kPredict; }
  bool knows_model() const { return !graph.nodes().empty(); }
  // Of a table's features.
  int64_t column_count() const {
    return preprocessing.fill().empty() ? ElementCount(input()) : preprocessing.fill_size();
  }
  Shape input() const { return ToShape(graph.input_shape()); }
  int64_t classes() const { return ClassCount(job, graph); }
  int64_t target_count() const { return classes() > 0 ? 1 : ElementCount(OutputShape(graph)); }
};

template <typename... Parts>
void WarnOfData(const Parts&... parts) {
  spdlog::warn("{}", Printable(absl::StrCat(parts...)));
}

// A piece of a file, for a message.
inline std::string Quoted(std::string_view text) {
  constexpr size_t kShown = 60;
  return absl::StrCat("'", text.substr(0, kShown), text.size() > kShown ? "...'" : "'");
}

template <typename Range>
std::string QuotedList(const Range& texts) {
  std::string list;
  int count = 0;
  for (const auto& text : texts) {
    if (count == 12) return list + ", ...";
    absl::StrAppend(&list, count == 0 ? "" : ", ", Quoted(text));
    ++count;
  }
  return list;
}

}  // namespace accrual
