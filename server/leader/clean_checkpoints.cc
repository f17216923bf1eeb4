#include "server/leader/clean_checkpoints.h"

#include <absl/algorithm/container.h>
#include <spdlog/spdlog.h>

#include "common/base/text.h"

namespace accrual {
namespace {

// The record travels to a standby with each update. Any further host counts as there from the
// start.
constexpr int kMaxHosts = 1024;

// Drops the one whose hosts lose the fewest updates by it. The first always stays.
void MergeClosest(v1::Record& record) {
  const auto gap = [&](int i) { return record.clean(i).version() - record.clean(i - 1).version(); };
  int closest = 1;
  for (int i = 2; i < record.clean_size(); ++i) closest = gap(i) < gap(closest) ? i : closest;
  record.mutable_clean(closest - 1)->mutable_hosts()->MergeFrom(record.clean(closest).hosts());
  record.mutable_clean()->DeleteSubrange(closest, 1);
}

int CountHosts(const v1::Record& record) {
  int hosts = 0;
  for (const v1::CleanCheckpoint& clean : record.clean()) hosts += clean.hosts_size();
  return hosts;
}

const v1::CleanCheckpoint* FindListed(uint64_t host, const v1::Record& record) {
  for (const v1::CleanCheckpoint& clean : record.clean()) {
    if (absl::c_linear_search(clean.hosts(), host)) return &clean;
  }
  return nullptr;
}

bool CanList(uint64_t host, const v1::Record& record) {
  return host != 0 && !record.clean().empty() && CountHosts(record) < kMaxHosts;
}

void AddDeparture(const std::string& reason, v1::Record& record) {
  if (!absl::c_linear_search(record.departures(), reason)) record.add_departures(reason);
}

}  // namespace

void NoteContribution(uint64_t host, const std::optional<v1::CleanCheckpoint>& newest,
                      v1::Record& record) {
  if (record.clean().empty() && newest) *record.add_clean() = *newest;
  if (FindListed(host, record) != nullptr || !CanList(host, record)) return;
  if (newest && IdOf(*newest) > IdOf(*record.clean().rbegin())) *record.add_clean() = *newest;
  record.mutable_clean()->rbegin()->add_hosts(host);
  if (record.clean_size() > kMaxCleanCheckpoints) MergeClosest(record);
}

v1::Faults::Fault DescribeFault(const v1::Record& record, const Auditor::Identity& faulty,
                                int64_t incarnation) {
  v1::Faults::Fault fault;
  fault.set_worker(faulty.name);
  fault.set_process(faulty.process);
  fault.set_incarnation(incarnation);
  const v1::CleanCheckpoint* clean = FindListed(faulty.host, record);
  std::string next = "its host has not contributed";
  if (record.clean().empty()) {
    next = "its earlier work stays in the model";
    fault.set_departure(faulty.name + " was faulty, and its work was kept");
  } else if (record.clean(0).version() > 0) {
    fault.set_departure(absl::StrCat(faulty.name,
                                     " was faulty, and any work of its host before update ",
                                     record.clean(0).version(), " was kept"));
  }
  if (clean == nullptr && !record.clean().empty() && !CanList(faulty.host, record))
    clean = &record.clean(0);
  if (clean != nullptr) {
    fault.mutable_clean()->set_incarnation(clean->incarnation());
    fault.mutable_clean()->set_version(clean->version());
    next = absl::StrCat("the job returns to update ", FormatCount(clean->version()),
                        ", from before its host's first contribution");
  }
  spdlog::error("{} computes wrong numbers, as two other workers agree, and is barred; {}",
                faulty.name, next);
  return fault;
}

void NoteFaults(const FaultLog& faults, v1::Record& record) {
  record.clear_faulty_workers();
  record.clear_unrepeatable();
  for (const v1::Faults::Fault& fault : faults.faults()) {
    fault.worker().empty() ? record.set_unrepeatable(true)
                           : record.add_faulty_workers(fault.worker());
    if (!fault.departure().empty()) AddDeparture(fault.departure(), record);
  }
}

void NoteNoCleanCheckpoint(v1::Record& record) {
  const std::string reason = "no checkpoint was left from before a faulty worker's work";
  spdlog::warn("{}, so the run is not exact", reason);
  AddDeparture(reason, record);
}

}  // namespace accrual
