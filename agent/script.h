#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <thread>

#include "agent/regions.h"
#include "common/base/blocking_queue.h"
#include "proto/agent.pb.h"

namespace accrual {

// The agent's end of the socket to one script. Thread-safe.
class Script {
 public:
  // Called on the socket's thread: with each message that is about no task, and at last with none.
  using Listener = std::function<void(std::optional<v1::ToAgent>)>;

  // `regions` must outlive it.
  Script(FileDescriptor socket, Regions& regions, Listener listener);
  // Hangs up at once.
  ~Script();

  // Never blocks.
  void Send(v1::ToScript message);
  // Sends the buffer's region, unless the script has it.
  v1::Span Share(const HostBuffer& buffer);
  void SendLost();
  // Once all that was sent has left, the script reads the socket's end.
  void Finish();

  // Returns a number for a new task. Messages about earlier ones are dropped from now on.
  int64_t BeginTask();
  // The next message about that task. Empty once the script has gone, or `stop` is requested.
  std::optional<v1::ToAgent> Await(const std::stop_token& stop);

  // Whether any message has come since the last call.
  bool TakeHeard() { return heard_.exchange(false); }

 private:
  struct Outgoing {
    std::optional<v1::ToScript> message;  // None is the end.
    std::shared_ptr<const Region> region = nullptr;
  };

  void Read();
  void Write();

  const FileDescriptor socket_;
  Regions& regions_;
  const Listener listener_;
  BlockingQueue<Outgoing> outbox_;
  std::atomic<bool> heard_ = false;

  std::mutex mutex_;  // Guards the next five.
  std::condition_variable_any changed_;
  int64_t task_ = 0;
  std::deque<v1::ToAgent> inbox_;
  bool gone_ = false;
  std::map<int64_t, std::weak_ptr<const Region>> shared_;

  std::jthread writer_{[this] { Write(); }};
  std::jthread reader_{[this] { Read(); }};
};

}  // namespace accrual
