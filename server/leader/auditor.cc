#include "server/leader/auditor.h"

#include <absl/strings/str_cat.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <map>

#include "common/base/random.h"
#include "common/job/job.h"

namespace accrual {
namespace {

// Times training.audit: the share of the time that audits may take. A repeat takes longer than its
// round if it falls to a slower worker, or has to seek in a stream.
constexpr double kTimeFactor = 1.5;
// So that chance may put a few audits close together.
constexpr double kCreditSeconds = 1;
constexpr double kCreditRounds = 4;
// By each worker of a majority, before that counts. A program that is not deterministic can give
// the same result twice.
constexpr int kConfirmations = 8;
constexpr int kMaxAsked = 64;
constexpr uint64_t kAuditKey = 0xa0d17;

}  // namespace

bool IsAudited(const v1::Job& job) {
  return job.training().audit() > 0 && InexactSettings(job).empty();
}

Auditor::Auditor(const Plan& plan, Scheduler& scheduler, WorkerTable& workers, int shards,
                 v1::Record& record)
    : plan_(plan),
      scheduler_(scheduler),
      workers_(workers),
      shards_(shards),
      record_(record),
      enabled_(IsAudited(plan.job())) {}

bool Auditor::OnAdded(const Grant& grant, double now) {
  if (enabled_ && std::exchange(round_, grant.round) != grant.round)
    open_ = Chooses(grant.round, now);
  if (!open_) return false;
  const std::optional<v1::Ready>& ready = workers_.Find(grant.worker)->ready;
  // A worker with several kinds of devices does not say which one it has used.
  const std::string platform = ready && ready->platforms_size() == 1 ? ready->platforms(0) : "";
  checks_.push_back({grant, platform, {OpinionOf(grant)}});
  checks_.back().opinions.front().answered = true;
  return true;
}

// At random, since a fault may come at fixed intervals too.
bool Auditor::Chooses(int64_t round, double now) {
  const double share = plan_.job().training().audit();
  const double passed = now - std::exchange(round_began_at_, now).value_or(now);
  debt_seconds_ = std::max(debt_seconds_ - kTimeFactor * share * passed, 0.0);
  return !record_.unrepeatable() && scheduler_.workers() > 1 &&
         RandomUniform(RandomBits(plan_.job().seed(), kAuditKey), round) < share &&
         debt_seconds_ <= kCreditSeconds + kCreditRounds * passed;
}

Auditor::Opinion Auditor::OpinionOf(const Grant& grant) const {
  const WorkerTable::Peer& peer = *workers_.Find(grant.worker);
  return {.worker = {grant.worker, workers_.NameOf(grant.worker), peer.process, peer.host},
          .lease = grant.id,
          .due_at = grant.due_at,
          .shards_left = shards_};
}

Auditor::Opinion* Auditor::Find(int64_t lease) {
  for (Check& each : checks_) {
    const auto found = std::ranges::find(each.opinions, lease, &Opinion::lease);
    if (found != each.opinions.end()) return &*found;
  }
  return nullptr;
}

bool Auditor::OnRepeated(int64_t lease) {
  Opinion* opinion = Find(lease);
  if (opinion != nullptr) opinion->answered = true;
  return opinion != nullptr;
}

void Auditor::OnHash(const v1::Report::Hashed& hashed) {
  Opinion* opinion = Find(hashed.lease());
  if (opinion == nullptr) return;  // Its check has ended without it.
  opinion->hash += hashed.hash();
  --opinion->shards_left;
}

std::vector<Grant> Auditor::Advance(double now) {
  std::vector<Grant> grants;
  if (!open_ || faulty_) return grants;
  if (!waiting_since_) waiting_since_ = now;
  checks_.remove_if(
      [&](Check& each) { return faulty_ || record_.unrepeatable() || Advance(each, now, grants); });
  if (faulty_ || record_.unrepeatable()) checks_.clear();
  if (!checks_.empty()) return grants;
  debt_seconds_ += now - std::exchange(waiting_since_, std::nullopt).value_or(now);
  if (std::exchange(compared_, false)) record_.set_audited_rounds(record_.audited_rounds() + 1);
  open_ = faulty_.has_value();
  return grants;
}

bool Auditor::Advance(Check& check, double now, std::vector<Grant>& grants) {
  std::vector<Opinion>& opinions = check.opinions;
  if (check.asked == 0) return !Ask(check, Others(check), now, grants);
  // Its worker has left, or has computed NaN.
  std::erase_if(opinions, [&](const Opinion& each) {
    return !each.answered && scheduler_.Find(each.worker.id, each.lease) == nullptr;
  });
  if (opinions.size() < 2) return true;
  // Without a dispute, training waits no longer for a repeat than for any other work.
  if (const Opinion& last = opinions.back();
      !check.disputed && !last.answered && now > last.due_at) {
    scheduler_.MarkLate(last.lease);
    return true;
  }
  if (std::ranges::any_of(opinions, &Opinion::shards_left)) return false;
  compared_ = true;
  if (opinions[0].hash == opinions[1].hash) return true;
  if (!std::exchange(check.disputed, true)) {
    spdlog::warn("{} and {} computed different numbers for the same work; looking for the cause",
                 opinions[0].worker.name, opinions[1].worker.name);
  }
  return Resolve(check, now, grants);
}

bool Auditor::Resolve(Check& dispute, double now, std::vector<Grant>& grants) {
  std::map<WorkerId, std::vector<Opinion>> by_worker;
  for (const Opinion& each : dispute.opinions) by_worker[each.worker.id].push_back(each);
  const bool may_ask = dispute.asked < kMaxAsked;
  if (by_worker.size() < 3 && may_ask && Ask(dispute, Others(dispute), now, grants)) return false;

  std::optional<Identity> outvoted;
  std::map<uint64_t, int> votes;
  for (const auto& [id, own] : by_worker) ++votes[own.front().hash];
  for (const auto& [id, own] : by_worker) {
    if (by_worker.size() == 3 && votes.size() == 2 && votes[own.front().hash] == 1)
      outvoted = own.front().worker;
  }
  if (outvoted) by_worker.erase(outvoted->id);
  for (const auto& [id, own] : by_worker) {
    if (own.back().hash == own.front().hash) continue;
    GiveUp(absl::StrCat(
        own.front().worker.name, " computed different numbers when it repeated ",
        "its own work, so the program is not deterministic, or its hardware is faulty"));
    return true;
  }
  bool asked = false;
  for (const auto& [id, own] : by_worker) {
    if (may_ask && std::ssize(own) <= kConfirmations && scheduler_.HasWorker(id))
      asked |= Ask(dispute, {id}, now, grants);
  }
  if (asked) return false;
  faulty_ = outvoted;
  if (!outvoted) {
    GiveUp(
        absl::StrCat(dispute.opinions[0].worker.name, " and ", dispute.opinions[1].worker.name,
                     " computed different numbers for the same work, and no third worker agreed ",
                     "with either"));
  }
  return true;
}

// Those after the work's own worker come first, so that the repeats are spread evenly.
std::vector<WorkerId> Auditor::Others(const Check& check) const {
  std::vector<WorkerId> others;
  for (const auto& [id, peer] : workers_.peers()) {
    const auto is_same = [&](const Opinion& each) {
      return each.worker.id == id || (peer.process != 0 && each.worker.process == peer.process);
    };
    if (scheduler_.HasWorker(id) && peer.ready && peer.ready->platforms_size() == 1 &&
        peer.ready->platforms(0) == check.platform && (check.disputed || !scheduler_.IsLate(id)) &&
        std::ranges::none_of(check.opinions, is_same)) {
      others.push_back(id);
    }
  }
  std::ranges::rotate(others, std::ranges::upper_bound(others, check.work.worker));
  return others;
}

bool Auditor::Ask(Check& check, const std::vector<WorkerId>& candidates, double now,
                  std::vector<Grant>& grants) {
  if (candidates.empty()) return false;
  ++check.asked;
  grants.push_back(scheduler_.Repeat(check.work, candidates, now));
  check.opinions.push_back(OpinionOf(grants.back()));
  return true;
}

void Auditor::GiveUp(const std::string& reason) {
  spdlog::warn("{}; nobody is barred, the run is not exact, and it has no more audits", reason);
  doubt_ = reason;
  record_.set_unrepeatable(true);
}

}  // namespace accrual
