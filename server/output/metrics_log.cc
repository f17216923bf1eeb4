#include "server/output/metrics_log.h"

#include <nlohmann/json.hpp>

#include "server/output/run_folder.h"

namespace accrual {
namespace {

// Reads from the end, since all before the first line of an earlier version stays.
size_t BytesToKeep(std::string_view text, int64_t version, const v1::Record& record) {
  text = text.substr(0, text.rfind('\n') + 1);  // A kill may have torn the last line.
  size_t keep = text.size();
  while (!text.empty()) {
    const size_t start = text.substr(0, text.size() - 1).rfind('\n') + 1;
    nlohmann::json line = nlohmann::json::parse(text.substr(start), nullptr, false);
    const bool valid = line.is_object() && line["updates"].is_number();
    // A standby may go on from a later update than the one that its primary stopped at.
    if (valid && line["updates"] < version && line["event"] != "end") break;
    if (!valid || line["updates"] > version || line["event"] == "end" ||
        (line["event"] == "epoch" && line["epoch"] > record.epochs_ended()) ||
        (line["event"] == "validation" && line["version"] > record.validated_version())) {
      keep = start;
    }
    text = text.substr(0, start);
  }
  return keep;
}

std::string LinesToKeep(const Disk& disk, int64_t version, const v1::Record& record) {
  const absl::StatusOr<Bytes> file = disk.Read(kMetricsFile);
  if (!file.ok()) return "";
  return std::string(file->view.substr(0, BytesToKeep(file->view, version, record)));
}

}  // namespace

MetricsLog::MetricsLog(Disk& disk, int64_t version, const v1::Record& record,
                       LinesCallback on_lines)
    : on_lines_(std::move(on_lines)),
      kept_(LinesToKeep(disk, version, record)),
      file_(disk, kMetricsFile, kept_->size()) {}

void MetricsLog::Append(const nlohmann::ordered_json& line) {
  const std::string text = DumpJson(line, -1);
  file_.Append(text);
  const bool anew = kept_.has_value();
  std::string lines = std::exchange(kept_, std::nullopt).value_or("") + text;
  if (on_lines_) on_lines_(std::move(lines), anew);
}

std::string DumpJson(const nlohmann::ordered_json& json, int indent) {
  return json.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace accrual
