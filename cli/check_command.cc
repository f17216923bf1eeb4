#include <iostream>

#include "cli/command.h"
#include "cli/device_flags.h"
#include "cli/job_flags.h"
#include "common/shape.h"
#include "common/status.h"
#include "common/text.h"
#include "server/plan.h"
#include "worker/data/dataset.h"
#include "worker/model/initial_weights.h"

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
      count += ElementCount(parameter.shape());
      tensors.push_back(parameter.name() + " " + FormatShape(parameter.shape()));
    }
    rows.push_back(
        {std::string(v1::Layer::descriptor()->FindFieldByNumber(node.layer().kind_case())->name()),
         FormatShape(node.output_shape()), count > 0 ? FormatCount(count) : "",
         absl::StrJoin(tensors, ", ")});
  }
  return FormatTable(rows);
}

absl::Status Run(const Flags& flags) {
  ASSIGN_OR_RETURN(const CheckedJob checked, LoadAndCheck(flags.job));
  RETURN_IF_ERROR(InitialWeights(checked.file, checked.graph).status());
  const v1::Job& job = checked.file.job;
  ASSIGN_OR_RETURN(const JobData data, LoadJobData(job, checked.graph, flags.data_root));
  std::cout << LayerTable(checked.graph) << "\n" << DescribeJob(job, checked.graph) << "\n";
  std::cout << "train: " << FormatCount(data.train.rows()) << " rows";
  if (job.training().has_slots()) {
    std::cout << ", " << FormatCount(Plan(job, data.train.rows()).rounds_per_epoch())
              << " round(s) an epoch";
  }
  std::cout << "\nvalidation: "
            << (data.validation ? FormatCount(data.validation->rows()) + " rows" : "none") << "\n";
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
