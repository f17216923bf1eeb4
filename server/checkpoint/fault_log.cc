#include "server/checkpoint/fault_log.h"

#include <google/protobuf/util/json_util.h>

#include <algorithm>

#include "common/base/status.h"

namespace accrual {

absl::StatusOr<FaultLog> FaultLog::Read(const Disk& disk) {
  FaultLog log;
  if (!disk.Has(kFaultsFile)) return log;
  ASSIGN_OR_RETURN(const Bytes file, disk.Read(kFaultsFile));
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  if (google::protobuf::util::JsonStringToMessage(file.view, &log.faults_, options).ok())
    return log;
  return BadInput(disk.PathOf(kFaultsFile),
                  " is damaged; copy it again. Without it, the job may go ",
                  "on from a checkpoint that holds a faulty worker's work");
}

absl::Status FaultLog::Add(Disk& disk, v1::Faults::Fault fault) {
  *faults_.add_faults() = std::move(fault);
  unwritten_ = true;
  return Flush(disk);
}

absl::Status FaultLog::Flush(Disk& disk) {
  if (!unwritten_) return absl::OkStatus();
  std::string text;
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = options.preserve_proto_field_names = true;
  RETURN_IF_ERROR(google::protobuf::util::MessageToJsonString(faults_, &text, options));
  RETURN_IF_ERROR(disk.Write(kFaultsFile, {text}));
  unwritten_ = false;
  return absl::OkStatus();
}

bool FaultLog::Bars(uint64_t process) const {
  return process != 0 && std::ranges::count(faults(), process, &v1::Faults::Fault::process) > 0;
}

bool FaultLog::Voids(const CheckpointId& id) const {
  return std::ranges::any_of(faults(), [&](const v1::Faults::Fault& fault) {
    return fault.has_clean() && id.incarnation <= fault.incarnation() &&
           id > CheckpointId{fault.clean().incarnation(), fault.clean().version()};
  });
}

}  // namespace accrual
