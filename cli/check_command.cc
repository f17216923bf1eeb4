#include <iostream>

#include "cli/command.h"
#include "cli/flags/device_flags.h"
#include "cli/flags/job_flags.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/tensor/graph.h"
#include "common/tensor/shape.h"
#include "data/job_data.h"
#include "data/reading.h"
#include "model/initial_weights.h"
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

void PrintPreprocessing(const v1::Preprocessing& found) {
  if (!found.columns().empty())
    std::cout << "features: " << Printable(QuotedList(found.columns())) << "\n";
  if (!found.counting_columns().empty())
    std::cout << "left out: " << Printable(QuotedList(found.counting_columns())) << "\n";
  if (!found.classes().empty())
    std::cout << "classes: " << Printable(QuotedList(found.classes())) << "\n";
  if (!found.mean().empty()) std::cout << "inputs are standardized from the training rows\n";
}

absl::Status Run(const Flags& flags) {
  ASSIGN_OR_RETURN(const CheckedJob checked, LoadAndCheck(flags.job));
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
  RETURN_IF_ERROR(InitialWeights(checked.file, checked.graph).status());
  ASSIGN_OR_RETURN(const JobData data, LoadJobData(job, checked.graph, flags.data_root));
  RETURN_IF_ERROR(DecodeImages(data.train));
  if (data.validation) RETURN_IF_ERROR(DecodeImages(*data.validation));
  std::cout << LayerTable(checked.graph) << "\n" << DescribeJob(job, checked.graph) << "\n";
  std::cout << "train: " << FormatCount(data.train.rows()) << " rows";
  if (job.training().has_slots()) {
    std::cout << ", " << FormatCount(Plan(job, data.train.rows()).rounds_per_epoch())
              << " round(s) an epoch";
  }
  std::cout << "\nvalidation: "
            << (data.validation ? FormatCount(data.validation->rows()) + " rows" : "none") << "\n";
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
