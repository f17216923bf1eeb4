#include "agent/script_table.h"

#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>

#include "agent/host_socket.h"
#include "common/base/text.h"

namespace accrual {
namespace {

constexpr std::chrono::duration<double> kTick(0.1);
constexpr int kTicksForServer = 10;

}  // namespace

ScriptTable::ScriptTable(FileDescriptor own, Regions& regions) : regions_(regions) {
  Add(std::move(own));
  watch_ = std::jthread([this](const std::stop_token& stop) { Watch(stop); });
}

ScriptTable::~ScriptTable() {
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_ = {};
  watch_ = {};
  // While the members are whole, since a script's thread tells of its end.
  std::vector<std::unique_ptr<Script>> scripts;
  const std::lock_guard lock(mutex_);
  for (Member& member : members_) scripts.push_back(std::move(member.script));
}

void ScriptTable::Add(FileDescriptor socket) {
  const std::lock_guard lock(mutex_);
  Member& member = members_.emplace_back();
  member.script = std::make_unique<Script>(std::move(socket), regions_,
                                           [this, &member](std::optional<v1::ToAgent> message) {
                                             OnMessage(member, std::move(message));
                                           });
}

void ScriptTable::Serve(FileDescriptor listener) {
  listener_ = std::move(listener);
  acceptor_ = std::jthread([this] {
    for (FileDescriptor peer; (peer = AcceptOwn(listener_)).valid();) Add(std::move(peer));
  });
}

void ScriptTable::OnMessage(Member& member, std::optional<v1::ToAgent> message) {
  const std::lock_guard lock(mutex_);
  if (!message) {
    member.gone = true;
  } else if (message->has_join()) {
    member.join = std::move(*message->mutable_join());
  } else if (message->has_ready() && member.join) {
    *member.join->mutable_ready() = std::move(*message->mutable_ready());
  } else if (message->has_stall() && member.lane && callbacks_) {
    OnStallLocked(member, message->stall());
  } else if (message->has_failure()) {
    member.failed = true;
    // The server counts it against the work, and ends the session itself.
    if (member.lane && callbacks_) {
      return callbacks_->on_result(absl::InternalError(message->failure()));
    }
    member.gone = true;
  }
  CompareLocked();
}

// The server keeps one stall for a worker, which another lane's progress must not end.
void ScriptTable::OnStallLocked(Member& member, const v1::Stall& stall) {
  member.stalled_lease = stall.stack().empty() ? std::nullopt : std::optional(stall.lease());
  const auto stalled = [&](const Member& other) {
    return other.lane && other.stalled_lease.has_value();
  };
  if (stall.stack().empty() && std::ranges::any_of(members_, stalled)) return;
  v1::ClientMessage message;
  *message.mutable_stall() = stall;
  if (callbacks_) callbacks_->tell(std::move(message));
}

// It counts ticks, so that the time for which it is suspended itself does not count.
void ScriptTable::Watch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  std::condition_variable_any sleeper;
  while (!sleeper.wait_for(lock, stop, kTick, [&] { return stop.stop_requested(); })) {
    for (Member& member : members_) {
      const bool could_work = CanWorkLocked(member);
      member.silent_seconds =
          member.script->TakeHeard() ? 0 : member.silent_seconds + kTick.count();
      if (!could_work || CanWorkLocked(member)) continue;
      spdlog::warn("{} has been silent for {}, so its work goes to the others",
                   Printable(member.join.value_or(v1::ToAgent::Join()).name()),
                   FormatDuration(lease_seconds_));
      if (!member.lane || !callbacks_) continue;
      v1::ClientMessage message;
      message.set_silent(true);
      callbacks_->tell(std::move(message));
      ticks_for_server_ = kTicksForServer;
    }
    if (ticks_for_server_ > 0) --ticks_for_server_;
    CompareLocked();
  }
}

bool ScriptTable::CanWorkLocked(const Member& member) const {
  return member.join && !member.gone && member.silent_seconds <= lease_seconds_;
}

void ScriptTable::CompareLocked() {
  const bool admits = work_ == Work::kNone || work_ == Work::kUnderWay;
  const auto same = [&](const Member& member) {
    return member.lane ? CanWorkLocked(member) : !(admits && CanWorkLocked(member));
  };
  if (members_.front().gone || (ticks_for_server_ == 0 && !std::ranges::all_of(members_, same)))
    session_.request_stop();
  changed_.notify_all();
}

std::optional<ScriptTable::Lanes> ScriptTable::AwaitLanes() {
  std::list<Member> left;
  std::unique_lock lock(mutex_);
  for (Member& member : members_) {
    member.lane = false;
    member.gone |= member.failed;
  }
  changed_.wait(lock, [&] {
    return members_.front().gone ||
           std::ranges::any_of(members_, [&](const Member& each) { return CanWorkLocked(each); });
  });
  if (members_.front().gone) return std::nullopt;
  session_ = {};
  Lanes lanes{.scripts = {}, .changed = session_.get_token()};
  for (auto next = members_.begin(); next != members_.end();) {
    const auto member = next++;
    member->lane = CanWorkLocked(*member);
    member->stalled_lease.reset();
    if (member->lane) lanes.scripts.push_back(member->script.get());
    if (member->gone) left.splice(left.end(), members_, member);
  }
  return lanes;
}

void ScriptTable::AwaitChange() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return session_.stop_requested(); });
}

void ScriptTable::ForEachJoin(absl::FunctionRef<void(const v1::ToAgent::Join&)> visit) {
  const std::lock_guard lock(mutex_);
  for (const Member& member : members_) {
    if (member.lane && member.join) visit(*member.join);
  }
}

v1::ToAgent::Join ScriptTable::FirstJoin() {
  const std::lock_guard lock(mutex_);
  return std::ranges::find_if(members_, &Member::lane)->join.value_or(v1::ToAgent::Join());
}

bool ScriptTable::AnyFailed() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(members_, &Member::failed);
}

void ScriptTable::SetLeaseSeconds(double seconds) {
  const std::lock_guard lock(mutex_);
  lease_seconds_ = seconds;
}

void ScriptTable::SetCallbacks(std::optional<LeaseRunner::Callbacks> callbacks) {
  const std::lock_guard lock(mutex_);
  callbacks_ = std::move(callbacks);
  work_ = Work::kNone;
  ticks_for_server_ = 0;
  if (!callbacks_) CompareLocked();
}

void ScriptTable::OnLeases() {
  const std::lock_guard lock(mutex_);
  if (work_ == Work::kNone) work_ = Work::kFirstLeases;
  if (work_ == Work::kAnswered) work_ = Work::kUnderWay;
}

void ScriptTable::OnAnswer(int64_t lease) {
  const std::lock_guard lock(mutex_);
  if (work_ == Work::kFirstLeases) work_ = Work::kAnswered;
  for (Member& member : members_) {
    if (member.stalled_lease == lease) member.stalled_lease.reset();
  }
}

void ScriptTable::End(const std::vector<v1::ToScript>& messages) {
  shutdown(listener_.get(), SHUT_RDWR);
  acceptor_ = {};
  listener_ = FileDescriptor();
  std::unique_lock lock(mutex_);
  for (const Member& member : members_) {
    if (member.lane) {
      for (const v1::ToScript& message : messages) member.script->Send(message);
    }
    member.script->Finish();
  }
  changed_.wait(lock, [&] {
    return std::ranges::all_of(members_,
                               [](const Member& each) { return each.gone || !each.lane; });
  });
}

}  // namespace accrual
