#include "server/leader/script_waiter.h"

#include <spdlog/spdlog.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/store/object_url.h"
#include "server/checkpoint/file.h"
#include "server/leader/join_checks.h"
#include "server/output/run_folder.h"
#include "server/shard/worker_table.h"

namespace accrual {

void ScriptWaiter::Handle(Event event) {
  if (const auto* asked = std::get_if<event::Asked>(&event)) {
    asked->answer->set_name(job_.job.name());
    asked->answer->set_state("waiting for workers");
    asked->answer->set_shards(options_.shards);
  } else if (const auto* left = std::get_if<event::Left>(&event)) {
    std::erase_if(events_, [&](const Event& held) {
      return std::get<event::Received>(held).stream == left->stream;
    });
  } else if (auto* received = std::get_if<event::Received>(&event)) {
    // A stream is not read while its event is held, so a follower's waits with its offer.
    if (!received->message.report().has_offer() && !outcome_) {
      if (const absl::Status fault = Complete(received->message.hello()); !fault.ok()) {
        spdlog::warn("a worker was refused: {}", Printable(fault.message()));
        return received->stream->Close(fault);
      }
      outcome_ = absl::OkStatus();
    }
    events_.push_back(std::move(event));
  } else if (std::holds_alternative<event::Interrupt>(event)) {
    outcome_ = Interrupted();
  } else if (options_.worker_timeout && clock_() - began_at_ > *options_.worker_timeout) {
    outcome_ = NoWorkerFor(*options_.worker_timeout);
  }
}

absl::Status ScriptWaiter::Complete(const v1::Hello& hello) {
  RETURN_IF_ERROR(CheckProtocol(hello));
  RETURN_IF_ERROR(CheckKind(job_.job, hello));
  const std::string& text = hello.script().job();
  RETURN_IF_ERROR(RefuseCredentials(text));
  RETURN_IF_ERROR(RefuseCredentials(hello.script().out()));
  ASSIGN_OR_RETURN(JobFile whole, CompleteJob(job_, text.empty() ? "model: external" : text));
  // A worker that does not fit the folder's run must not end the server, nor set its job.
  const std::unique_ptr<Disk> disk = options_.open_folder(whole.job, hello.script().out());
  ASSIGN_OR_RETURN(const std::optional<StoredRun> stored,
                   options_.overwrite ? std::optional<StoredRun>() : FindStoredRun(*disk));
  // A run that had no weights to keep counts as none.
  if (hello.run() != 0 && (options_.overwrite || !disk->Has(kCheckpointFolder))) return LostState();
  v1::Job planned = whole.job;
  std::string advice;
  if (!planned.training().has_slots()) {
    if (!stored && !options_.default_slots) {
      return BadInput("the job has no training.slots; give accrual.join `slots=`, the most ",
                      "devices that the job should use, or the server --set training.slots=N");
    }
    const int slots = stored ? stored->job.training().slots() : *options_.default_slots;
    planned.mutable_training()->set_slots(slots);
    if (slots != options_.default_slots.value_or(slots)) {
      advice =
          absl::StrCat(". The run has ", slots, " slot(s), so give accrual.updates slots=", slots);
    }
  }
  absl::Status fit = CheckScript(planned, hello.script());
  if (stored) fit.Update(CheckSameJob(*disk, stored->job, planned));
  if (!fit.ok()) return BadInput(fit.message(), advice);
  for (const std::string& warning : whole.warnings) spdlog::warn("{}", Printable(warning));
  job_ = std::move(whole);
  out_ = hello.script().out();
  return absl::OkStatus();
}

}  // namespace accrual
