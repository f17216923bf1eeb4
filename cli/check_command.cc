#include <absl/strings/str_split.h>
#include <spdlog/spdlog.h>

#include <iostream>

#include "cli/command.h"
#include "cli/flags/device_flags.h"
#include "cli/flags/job_flags.h"
#include "cli/flags/starting_point.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/columns.h"
#include "common/tensor/graph.h"
#include "common/tensor/shape.h"
#include "data/faults.h"
#include "data/job_data.h"
#include "data/reading.h"
#include "server/schedule/plan.h"

namespace accrual {
namespace {

struct Flags {
  JobFlags job;
  std::optional<std::filesystem::path> data_root;
};

std::string LayerTable(const v1::Graph& graph) {
  std::vector<std::vector<std::string>> rows = {{"layer", "output", "parameters", "tensors"},
                                                {"input", FormatShape(graph.input_shape())}};
  for (const v1::Node& node : graph.nodes()) {
    int64_t count = 0;
    std::vector<std::string> tensors;
    for (const int index : node.parameters()) {
      const v1::Parameter& parameter = graph.parameters(index);
      if (parameter.kind() != v1::Parameter::WEIGHT) continue;
      count += ElementCount(parameter.shape());
      tensors.push_back(absl::StrCat(Printable(parameter.name()), " ",
                                     FormatShape(parameter.shape()),
                                     parameter.frozen() ? " frozen" : ""));
    }
    if (node.layer().has_embedding()) {
      tensors.push_back(absl::StrCat(graph.tables_size(), " table(s) '",
                                     Printable(graph.tables(0).name()), "' of ",
                                     graph.tables(0).dim(), " floats a row"));
    }
    rows.push_back({KindOf(node), FormatShape(node.output_shape()),
                    count > 0 ? FormatCount(count) : "", absl::StrJoin(tensors, ", ")});
  }
  return FormatTable(rows);
}

// Training would find a damaged image only once a minibatch includes it.
absl::Status DecodeImages(const Dataset& dataset) {
  if (dataset.examples().images() == nullptr) return absl::OkStatus();
  return ForEachRow(dataset, [](std::span<const float>) {});
}

std::string DescribeEncoding(const ColumnInputs& column, double fill) {
  if (column.encoding == nullptr) return "a number";
  if (column.is_number()) {
    return absl::StrCat("a number, with its mean ", fill,
                        " in the gaps, and an indicator of those");
  }
  if (column.Is(v1::ColumnEncoding::EMBEDDED)) return "a row of the embedding";
  const auto& all = column.encoding->categories();
  std::vector<std::string_view> named(all.begin(), all.end());
  const bool gaps = std::erase(named, "") > 0;
  return absl::StrCat("one-hot: ", QuotedList(named), gaps ? " and a gap" : "");
}

// What became of each of a table's feature columns. Inputs count from 1.
std::string ColumnTable(const v1::Preprocessing& found) {
  std::vector<std::vector<std::string>> rows = {{"column", "inputs", "becomes"}};
  const std::vector<ColumnInputs> columns = InputsOfColumns(found);
  for (int i = 0; i < found.fill_size(); ++i) {
    const ColumnInputs& column = columns[i];
    const bool named = !found.columns().empty();
    std::string inputs = column.count == 0 ? "" : absl::StrCat(column.first + 1);
    if (column.count > 1) absl::StrAppend(&inputs, "-", column.first + column.count);
    const bool left_out =
        named && std::ranges::count(found.counting_columns(), found.columns(i)) > 0;
    rows.push_back({named ? Printable(Quoted(found.columns(i))) : absl::StrCat("feature ", i + 1),
                    inputs,
                    left_out ? "0, since it only numbers the rows"
                             : Printable(DescribeEncoding(column, found.fill(i)))});
  }
  return FormatTable(rows);
}

std::string DescribeRows(const Dataset& dataset, bool with_left_out) {
  const int64_t left_out = with_left_out ? dataset.examples().parts()[0].unlabelled_rows : 0;
  return absl::StrCat(FormatCount(dataset.rows()), " rows",
                      left_out > 0 ? absl::StrCat(" (", FormatCount(left_out),
                                                  " more have no label, and are left out)")
                                   : "");
}

// Gives each of several faults a line.
absl::Status Report(const absl::Status& faults) {
  const std::vector<std::string_view> each = absl::StrSplit(faults.message(), kFaultSeparator);
  if (each.size() == 1) return faults;
  for (const std::string_view fault : each) spdlog::error("{}", Printable(fault));
  return {faults.code(), absl::StrCat("found ", each.size(), " faults; see above")};
}

void PrintPreprocessing(const v1::Preprocessing& found) {
  if (!found.columns().empty())
    std::cout << "features: " << Printable(QuotedList(found.columns())) << "\n";
  if (!found.counting_columns().empty())
    std::cout << "left out: " << Printable(QuotedList(found.counting_columns())) << "\n";
  if (!found.classes().empty())
    std::cout << "classes: " << Printable(QuotedList(found.classes())) << "\n";
  if (!found.mean().empty()) std::cout << "inputs are standardized from the training rows\n";
  if (!found.encodings().empty()) std::cout << "\n" << ColumnTable(found);
}

absl::Status Run(const Flags& flags) {
  ASSIGN_OR_RETURN(CheckedJob checked, LoadAndCheck(flags.job));
  const v1::Job& job = checked.file.job;
  if (checked.file.incomplete) {
    std::cout << Printable(job.name())
              << ": the first worker brings the model, the rows and the optimizer\n";
    return absl::OkStatus();
  }
  if (IsExternal(job)) {
    std::cout << DescribeJob(job, checked.graph)
              << "\nthe first worker brings the model and the rows\n";
    return absl::OkStatus();
  }
  const auto make_graph = [&](const v1::Preprocessing& columns) -> absl::StatusOr<v1::Graph> {
    RETURN_IF_ERROR(FollowColumns(columns, checked));
    return checked.graph;
  };
  const absl::StatusOr<JobData> loaded =
      LoadJobData(job, checked.graph, flags.data_root, {.make_graph = make_graph});
  absl::Status faults = loaded.status();
  if (!checked.graph.nodes().empty()) AddFault(CheckInitialModel(checked), faults);
  if (!faults.ok()) return Report(faults);
  const JobData& data = *loaded;
  RETURN_IF_ERROR(DecodeImages(data.train));
  if (data.validation) RETURN_IF_ERROR(DecodeImages(*data.validation));
  std::cout << LayerTable(checked.graph) << "\n" << DescribeJob(job, checked.graph) << "\n";
  std::cout << "train: " << DescribeRows(data.train, /*with_left_out=*/true);
  if (job.training().has_slots()) {
    std::cout << ", " << FormatCount(Plan(job, data.train.rows()).rounds_per_epoch())
              << " round(s) an epoch";
  }
  std::cout << "\nvalidation: "
            << (data.validation ? DescribeRows(*data.validation, job.data().has_validation())
                                : "none")
            << "\n";
  PrintPreprocessing(data.preprocessing);
  return absl::OkStatus();
}

}  // namespace

Command AddCheck(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command =
      app.add_subcommand("check", "Checks a job and its data, and prints their sizes");
  flags->job.AddTo(*command);
  AddDataRootFlag(*command, flags->data_root);
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual
