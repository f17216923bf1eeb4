#include <absl/strings/str_format.h>

#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/flags/bucket_flags.h"
#include "cli/runs/comparison.h"
#include "common/base/files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/bucket/open_folder.h"
#include "server/monitoring/history.h"
#include "server/monitoring/line.h"
#include "server/monitoring/page.h"
#include "server/output/run_folder.h"

namespace accrual {
namespace {

using Json = nlohmann::ordered_json;

struct Flags {
  std::vector<std::filesystem::path> folders;
  std::optional<double> target;
  bool json = false;
  std::filesystem::path html;
  BucketOptions bucket = ReadersBucketOptions();
};

std::vector<std::string> ToRow(const RunGroup& group) {
  std::string runs = absl::StrCat(group.runs);
  if (group.unfinished > 0) absl::StrAppend(&runs, " (", group.unfinished, " unfinished)");
  std::string accuracy = "-";
  if (group.accuracy) {
    accuracy = absl::StrFormat("%.2f%%", 100 * group.accuracy->mean);
    if (group.runs - group.unfinished > 1) {
      absl::StrAppendFormat(&accuracy, " ± %.2f", 100 * group.accuracy->deviation);
    }
  }
  std::string time = "-";
  if (group.seconds_to_target) {
    time = absl::StrFormat("%.1fs", *group.seconds_to_target);
    if (group.reached < group.runs)
      absl::StrAppendFormat(&time, " (%d of %d)", group.reached, group.runs);
  }
  return {group.label,
          runs,
          accuracy,
          group.validation_loss ? absl::StrFormat("%.4g", group.validation_loss->mean) : "-",
          absl::StrFormat("%.2f (max %d)", group.staleness_mean, group.staleness_max),
          FormatCount(std::llround(group.examples_per_second)),
          time};
}

Json ToJson(const RunGroup& group) {
  return {{"label", group.label},
          {"runs", group.runs},
          {"unfinished", group.unfinished},
          {"accuracy", group.accuracy ? Json(group.accuracy->mean) : Json()},
          {"accuracy_deviation", group.accuracy ? Json(group.accuracy->deviation) : Json()},
          {"validation_loss", group.validation_loss ? Json(group.validation_loss->mean) : Json()},
          {"staleness_mean", group.staleness_mean},
          {"staleness_max", group.staleness_max},
          {"examples_per_second", group.examples_per_second},
          {"reached", group.reached},
          {"seconds_to_target", group.seconds_to_target ? Json(*group.seconds_to_target) : Json()}};
}

absl::Status WritePage(const Flags& flags, const std::vector<RunGroup>& groups,
                       const std::vector<std::vector<std::string>>& rows) {
  const std::filesystem::path& path = flags.html;
  if (const absl::StatusOr<Bytes> old = MapFile(path);
      old.ok() && !old->view.empty() && !old->view.starts_with(kPageHeader)) {
    return BadInput(path.string(), " exists, and is no page of Accrual's; choose another name");
  }
  Json runs = Json::array();
  for (const RunGroup& group : groups) {
    for (const std::filesystem::path& folder : group.folders) {
      ASSIGN_OR_RETURN(const Bytes lines, OpenFolder(folder, flags.bucket)->Read(kMetricsFile));
      History history;
      ForEachLine(lines.view, [&](const Line& line) { history.Add(line); });
      runs.push_back(history.ToJson());
      runs.back()["label"] = group.label;
      for (const char* unshown : {"events", "workers"}) runs.back().erase(unshown);
    }
  }
  const std::string subtitle =
      absl::StrCat(runs.size(), " run(s). Those that differ only in their seed share a color.");
  return WriteThrough(
      path,
      RenderPage(
          {{"title", "Comparison"}, {"subtitle", subtitle}, {"table", rows}, {"runs", runs}}));
}

absl::Status Run(const Flags& flags) {
  std::vector<RunReport> reports;
  for (const std::filesystem::path& folder : flags.folders) {
    ASSIGN_OR_RETURN(reports.emplace_back(), ReadRunReport(*OpenFolder(folder, flags.bucket)));
  }
  const std::optional<double> target = flags.target ? flags.target : DefaultTarget(reports);
  const std::vector<RunGroup> groups = GroupRuns(reports, target);
  std::vector<std::vector<std::string>> rows = {
      {"job", "runs", "accuracy", "loss", "staleness", "examples/s",
       target ? absl::StrFormat("time to %g%%", 100 * *target) : "time to accuracy"}};
  for (const RunGroup& group : groups) rows.push_back(ToRow(group));
  if (!flags.html.empty()) RETURN_IF_ERROR(Annotate(WritePage(flags, groups, rows), "--html"));
  if (flags.json) {
    Json json = {{"target", target ? Json(*target) : Json()}, {"groups", Json::array()}};
    for (const RunGroup& group : groups) json["groups"].push_back(ToJson(group));
    std::cout << json.dump(2, ' ', false, Json::error_handler_t::replace) << "\n";
    return absl::OkStatus();
  }
  std::cout << FormatTable(rows);
  return absl::OkStatus();
}

}  // namespace

Command AddCompare(CLI::App& app) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* command = app.add_subcommand("compare", "Prints runs side by side, with seeds grouped");
  command->add_option("DIR", flags->folders, "Runs' output folders")->required();
  command
      ->add_option("--target", flags->target,
                   "The accuracy to time (default: 2 points under the best)")
      ->check(CLI::Range(0.0, 1.0));
  command->add_flag("--json", flags->json, "Prints JSON");
  command->add_option("--html", flags->html, "Also writes a page that overlays their curves")
      ->type_name("FILE");
  AddBucketFlags(*command, flags->bucket);
  return {command, [flags](Console&) { return Run(*flags); }};
}

}  // namespace accrual
