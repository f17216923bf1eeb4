#include "server/leader/join_checks.h"

#include <absl/algorithm/container.h>
#include <absl/strings/str_join.h>
#include <spdlog/spdlog.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"
#include "server/checkpoint/file.h"
#include "server/output/run_folder.h"
#include "server/schedule/plan.h"

namespace accrual {
namespace {

absl::Status CheckSameData(std::string_view key, const v1::DataInfo& theirs,
                           const v1::DataInfo& expected) {
  if (theirs.rows() == expected.rows() && theirs.fingerprint() == expected.fingerprint()) {
    return absl::OkStatus();
  }
  return BadInput(key, " differs from the data that the run began on (", FormatCount(theirs.rows()),
                  " rows against ", FormatCount(expected.rows()),
                  theirs.rows() == expected.rows() ? ", with other content" : "",
                  "); copy the same files, or point --data-root at them. To train on this data, ",
                  "start the job with --overwrite, or with --resume-from in a new folder");
}

absl::Status CheckSameDataset(std::string_view what, const v1::DataInfo& theirs,
                              const v1::DataInfo& expected) {
  if (theirs.shards() != expected.shards()) {
    return BadInput("its ", what, " is a stream of ", theirs.shards(),
                    " shard(s), and the run's of ", expected.shards(),
                    "; give every worker the same, or use --overwrite");
  }
  if (theirs.rows() == expected.rows() && theirs.fingerprint() == expected.fingerprint()) {
    if (!theirs.has_sample() || !expected.has_sample() || theirs.sample() == expected.sample()) {
      return absl::OkStatus();
    }
    return BadInput(
        "the content of its ", what, " differs from the run's, going by a sample of ",
        "its rows; give every worker the same, or go on in a new run with --resume-from. If ",
        "the rows are meant to vary, give that run's workers one `fingerprint=`");
  }
  return BadInput("its ", what, " differs from the run's (", FormatCount(theirs.rows()),
                  " rows against ", FormatCount(expected.rows()),
                  theirs.rows() == expected.rows() ? ", with another fingerprint" : "",
                  "); give every worker the same, or start the job with --overwrite");
}

// Whether the job can be planned for so many rows. A stream has 0.
absl::Status CheckRows(const v1::Job& job, int64_t rows) {
  const v1::Training& training = job.training();
  if (rows < 0 || rows > UINT32_MAX) return BadInput("its number of rows is out of range");
  if (rows == 0 &&
      (!SumsRounds(job) || training.reduction() != v1::Training::MEAN ||
       job.has_local_optimizer() || job.data().drop_last() ||
       job.schedule().type() != v1::Schedule::CONSTANT || job.schedule().warmup_epochs() > 0)) {
    return BadInput("a stream needs bsp, `accrue: true` and `reduction: mean`, without local ",
                    "passes or drop_last, and a scheduler in place of the job's `schedule`, which ",
                    "counts epochs of a known length; change the job");
  }
  if (rows > 0 && Partition(job, rows).SizeOf(0) == 0) {
    return BadInput("drop_last leaves none of the ", FormatCount(rows), " rows for ",
                    training.slots(), " slot(s) of ", training.batch_size(),
                    "; turn it off, or use smaller batches");
  }
  return absl::OkStatus();
}

// Only the first worker's initial weights are used. Any worker may be first, so all should agree.
absl::Status AdmitExternal(const v1::Job& job, const v1::Ready& ready, v1::Record& record) {
  RETURN_IF_ERROR(CheckSameDataset("data set", ready.train(), record.train_data()));
  RETURN_IF_ERROR(CheckSameDataset("validation set", ready.validation(), record.validation_data()));
  if (ready.init_fingerprint() == record.init_fingerprint()) return absl::OkStatus();
  constexpr std::string_view kReason = "workers brought different initial weights";
  constexpr std::string_view kRemedy = "set a seed before the model is built";
  if (job.training().require_exact()) {
    return BadInput("the job has training.require_exact, and ", kReason, "; ", kRemedy);
  }
  if (!absl::c_linear_search(record.departures(), kReason)) {
    record.add_departures(kReason);
    spdlog::warn(
        "{}, and the run keeps those that it began with; to repeat it bit for bit, {}, and to "
        "begin with others, use --overwrite",
        kReason, kRemedy);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LostState() {
  return absl::FailedPreconditionError(
      "it has worked on a run that this server does not hold, so the server has lost its state or "
      "serves another job; restart the server on that run's --out folder, or restart the worker");
}

absl::Status CheckKind(const v1::Job& job, const v1::Hello& hello) {
  if (hello.external() == IsExternal(job)) return absl::OkStatus();
  if (hello.external()) {
    return BadInput("the job has a model of its own; use `accrual worker`, or `model: external`");
  }
  return BadInput(
      "the job has `model: external`, so its workers are your own program; start that, ",
      "as in `accrual train JOB -- python train.py`");
}

absl::Status CheckScript(const v1::Job& job, const v1::ScriptJob& script) {
  if (!job.has_script()) return absl::OkStatus();
  v1::Job theirs;
  if (!script.job().empty())
    RETURN_IF_ERROR(ReadYaml(script.job(), "accrual.join", {}, theirs).status());
  if (theirs.script().fingerprint() != job.script().fingerprint()) {
    return BadInput("its optimizer or its scheduler differs from the run's; run the same program ",
                    "on every worker, go on in a new run with --resume-from, or use --overwrite");
  }
  RETURN_IF_ERROR(CheckRows(job, script.rows()));
  if (!job.script().scheduled()) return absl::OkStatus();
  const Plan plan(job, script.rows());
  const std::string size = absl::StrCat(" with ", plan.slots(), " slot(s); ");
  for (const int64_t updates : script.schedule_updates()) {
    if (plan.steps() == 0 || updates == plan.steps()) continue;
    return BadInput(
        "its scheduler is made for ", FormatCount(updates), " updates, and the job has ",
        FormatCount(plan.steps()), size,
        "build it with accrual.updates(loader, epochs=, slots=), and give accrual.join ",
        "the same. For one that steps once an epoch, add scheduler_step=\"epoch\"");
  }
  for (const int64_t epochs : script.schedule_epochs()) {
    if (plan.epochs() == 0 || epochs == plan.epochs()) continue;
    return BadInput("its scheduler is made for ", FormatCount(epochs), " epochs, and the job has ",
                    FormatCount(plan.epochs()), "; give it and accrual.join the same number");
  }
  return absl::OkStatus();
}

absl::Status CheckReady(const v1::Job& job, const v1::Ready& ready) {
  const bool validates = IsExternal(job) ? ready.has_validation() : Validates(job);
  const auto plausible = [](int64_t rows) { return rows > 0 && rows <= UINT32_MAX; };
  const bool stream = IsExternal(job) && ready.train().shards() > 0 && ready.train().rows() == 0;
  if (ready.lanes() < 1 || ready.platforms().empty() ||
      !(stream || plausible(ready.train().rows())) ||
      (validates ? !plausible(ready.validation().rows()) : ready.has_validation())) {
    return absl::FailedPreconditionError(
        "Ready needs a lane, a platform, and rows for each of the job's splits");
  }
  if (!validates && NeedsValidation(job)) {
    return BadInput(
        "the job has `best`, training.validate_every or ReduceLROnPlateau, and the ",
        "program nothing to validate on; give accrual.join a `validation` and a `validate`");
  }
  return CheckRows(job, ready.train().rows());
}

absl::Status CheckOffer(const v1::Job& job, int shards, const v1::Report::Offer& offer) {
  if (offer.count() != shards || offer.index() < (offer.standby() ? 0 : 1) ||
      offer.index() >= shards) {
    return BadInput("it is shard ", offer.index(), " of ", offer.count(), ", and the job has ",
                    shards, " shard(s); give every server the same --peers");
  }
  if (offer.format() != kCheckpointFormat)
    return BadInput("it is of another release than shard 0; upgrade all servers together");
  if (!offer.has_job()) return absl::OkStatus();
  // A follower stays up while shard 0 is restarted with more epochs.
  const std::vector<std::string> differences = ResumeDifferences(offer.job(), job);
  if (differences.empty()) return absl::OkStatus();
  return BadInput("its job differs from shard 0's (", absl::StrJoin(differences, "; "),
                  "); give every server the same job");
}

absl::Status Admit(const v1::Job& job, const v1::Ready& ready, v1::Record& record) {
  if (IsExternal(job)) {
    RETURN_IF_ERROR(AdmitExternal(job, ready, record));
  } else {
    RETURN_IF_ERROR(CheckSameData("data.train", ready.train(), record.train_data()));
    RETURN_IF_ERROR(CheckSameData("data.validation", ready.validation(), record.validation_data()));
  }
  const std::string expected = record.platforms(0);
  for (const std::string& platform : ready.platforms()) {
    if (platform == expected) continue;
    if (job.training().require_exact()) {
      return BadInput("the job has training.require_exact, and runs on '", expected, "', not '",
                      platform, "'; use devices of that kind");
    }
    if (absl::c_linear_search(record.platforms(), platform)) continue;
    record.add_platforms(platform);
    spdlog::warn(
        "a worker runs on '{}', unlike the first ('{}'), so the run cannot be repeated "
        "bit for bit; training.require_exact would refuse it",
        Printable(platform), Printable(expected));
  }
  return absl::OkStatus();
}

}  // namespace accrual
