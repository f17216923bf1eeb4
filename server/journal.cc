#include "server/journal.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "common/text.h"
#include "server/run_folder.h"

namespace accrual {
namespace {

// Reads from the end, since all before the first line of an earlier version stays.
size_t BytesToKeep(std::string_view text, int64_t version, int64_t epochs_ended) {
  text = text.substr(0, text.rfind('\n') + 1);  // A kill may have torn the last line.
  size_t keep = text.size();
  while (!text.empty()) {
    const size_t start = text.substr(0, text.size() - 1).rfind('\n') + 1;
    nlohmann::json line = nlohmann::json::parse(text.substr(start), nullptr, false);
    const bool valid = line.is_object() && line["updates"].is_number();
    if (valid && line["updates"] < version) break;
    if (!valid || line["updates"] > version || line["event"] == "end" ||
        (line["event"] == "epoch" && line["epoch"] > epochs_ended)) {
      keep = start;
    }
    text = text.substr(0, start);
  }
  return keep;
}

}  // namespace

Journal::Journal(Disk& disk, int64_t version, int64_t epochs_ended) : disk_(disk) {
  const absl::StatusOr<Bytes> file = disk.Read(kMetricsFile);
  if (file.ok()) bytes_ = BytesToKeep(file->view, version, epochs_ended);
}

void Journal::Append(const nlohmann::ordered_json& line) {
  const bool failed_before = !unwritten_.empty();
  unwritten_ += DumpJson(line, -1);
  if (const absl::Status status = disk_.WriteEnd(kMetricsFile, bytes_, unwritten_); status.ok()) {
    bytes_ += std::exchange(unwritten_, {}).size();
  } else if (!failed_before) {
    spdlog::warn("{}; its lines wait in memory", Printable(status.message()));
  }
}

std::string DumpJson(const nlohmann::ordered_json& json, int indent) {
  return json.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

}  // namespace accrual
