#pragma once

#include <absl/functional/function_ref.h>

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>
#include <vector>

#include "agent/script.h"
#include "client/trainer.h"

namespace accrual {

// The scripts that an agent works for. A session's lanes are fixed, so it ends whenever a script
// comes, goes, falls silent or speaks again. Thread-safe.
class ScriptTable {
 public:
  struct Lanes {
    std::vector<Script*> scripts;  // Valid until the next call of AwaitLanes.
    std::stop_token changed;
  };

  // `own` leads to the process that started the agent. `regions` must outlive the table.
  ScriptTable(FileDescriptor own, Regions& regions);
  ~ScriptTable();

  // Takes the scripts that connect to it from now on.
  void Serve(FileDescriptor listener);
  bool serving() const { return listener_.valid(); }

  // Waits for a script that can work. Empty once the agent's own has gone.
  std::optional<Lanes> AwaitLanes();
  // Waits until those lanes' `changed` is requested.
  void AwaitChange();
  // With each lane's latest. `visit` must not call the table.
  void ForEachJoin(absl::FunctionRef<void(const v1::ToAgent::Join&)> visit);
  v1::ToAgent::Join FirstJoin();
  // Whether a lane has left with an error of its own.
  bool AnyFailed();

  void SetLeaseSeconds(double seconds);
  // Where the lanes' stalls and failures go; nowhere without them.
  void SetCallbacks(std::optional<LeaseRunner::Callbacks> callbacks);

  void OnLeases();
  void OnAnswer(int64_t lease);

  // Sends the messages to the lanes, and waits until those have hung up. The others start again.
  void End(const std::vector<v1::ToScript>& messages);

 private:
  struct Member {
    std::optional<v1::ToAgent::Join> join = {};
    bool lane = false;
    bool failed = false;
    bool gone = false;
    double silent_seconds = 0;
    std::optional<int64_t> stalled_lease = {};
    std::unique_ptr<Script> script = nullptr;
  };

  void Add(FileDescriptor socket);
  void OnMessage(Member& member, std::optional<v1::ToAgent> message);
  void OnStallLocked(Member& member, const v1::Stall& stall);
  void Watch(const std::stop_token& stop);
  bool CanWorkLocked(const Member& member) const;
  void CompareLocked();

  Regions& regions_;
  std::mutex mutex_;  // Guards the next seven.
  std::condition_variable_any changed_;
  std::list<Member> members_;  // The agent's own first.
  std::stop_source session_;
  double lease_seconds_ = 10;
  int ticks_for_server_ = 0;  // To end the session itself, once it was told of a silent lane.
  // The server gives up on work whose workers keep leaving. So a session with leases takes no new
  // lane until it has been given more after an answer, which has then arrived.
  enum class Work : uint8_t { kNone, kFirstLeases, kAnswered, kUnderWay } work_ = Work::kNone;
  std::optional<LeaseRunner::Callbacks> callbacks_;
  FileDescriptor listener_;
  std::jthread acceptor_;
  std::jthread watch_;
};

}  // namespace accrual
