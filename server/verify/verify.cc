#include "server/verify/verify.h"

#include "common/base/status.h"
#include "server/checkpoint/store.h"
#include "server/output/run_folder.h"
#include "server/output/table_files.h"
#include "server/verify/checkpoints.h"
#include "server/verify/models.h"

namespace accrual {
namespace {

using Pass = absl::FunctionRef<absl::Status(Findings&)>;

absl::Status RunPass(Pass pass, Findings& findings) {
  absl::Status status = pass(findings);
  RETURN_IF_ERROR(findings.disk().failure());
  status.Update(findings.refusal());
  return status;
}

// What a running job has removed or replaced during one pass is no longer named in the next. So
// only what both find is damage.
absl::StatusOr<Verdict> InTwoPasses(const Disk& disk, Pass pass) {
  Findings first(disk, nullptr);
  RETURN_IF_ERROR(RunPass(pass, first));
  Findings second(disk, &first);
  if (!first.Damage().empty()) {
    RETURN_IF_ERROR(disk.Refresh());
    RETURN_IF_ERROR(RunPass(pass, second));
  }
  return Verdict{second.Damage(), first.notes(), first.checkpoints, first.models};
}

}  // namespace

absl::StatusOr<Verdict> VerifyRun(const Disk& disk) {
  ASSIGN_OR_RETURN(const CheckpointNames names, CheckpointStore(disk).ListAll());
  // A job.yaml alone may be the user's own.
  if (names.empty() && !(disk.Has(kJobFile) && (disk.Has(kMetricsFile) || disk.Has(kModelFile)))) {
    return BadInput(disk.PathOf(""),
                    " holds no run; name a run's output folder, such as runs/NAME");
  }
  return InTwoPasses(disk, [&](Findings& findings) -> absl::Status {
    ASSIGN_OR_RETURN(const std::vector<v1::Manifest> resumable, VerifyCheckpoints(findings));
    if (findings.checkpoints == 0 && !disk.Has(kModelFile)) {
      findings.Check(std::string(kCheckpointFolder), "", [&] {
        return absl::DataLossError(disk.PathOf(kCheckpointFolder) + " holds no checkpoint");
      });
    }
    return VerifyModels(resumable, findings);
  });
}

absl::StatusOr<Verdict> VerifyPart(const Disk& disk, const std::string& name) {
  const bool tables = disk.Has(absl::StrCat(name, kTablesIndexFile));
  const bool present = disk.Has(name);
  RETURN_IF_ERROR(disk.failure());
  if (!present) return BadInput(disk.PathOf(name), " does not exist; check the path");
  return InTwoPasses(disk, [&](Findings& findings) {
    if (tables) {
      VerifyTables(name, findings);
    } else {
      VerifyModel(name, findings);
    }
    return absl::OkStatus();
  });
}

}  // namespace accrual
