#pragma once

#include <absl/status/statusor.h>

#include <chrono>
#include <memory>
#include <thread>

#include "common/base/blocking_queue.h"
#include "common/net/redialer.h"
#include "server/event.h"
#include "server/rpc/grpc_server.h"
#include "server/rpc/timer_thread.h"

namespace accrual {

// Runs a state machine with a real clock, threads and port, and a follower's connection to shard 0
// or a standby's to its primary.
class EventLoop {
 public:
  // Both must outlive the loop. Anyone may push an event::Interrupt.
  EventLoop(Disk& disk, BlockingQueue<Event>& events, size_t table_memory = SIZE_MAX);
  // Lets the background tasks finish.
  ~EventLoop();

  const Runtime& runtime() const { return runtime_; }

  // Returns the port.
  absl::StatusOr<int> Listen(const ListenOptions& options);
  // Keeps a stream to that server.
  void Follow(Redialer redialer);
  // Ends that, and drops its events. Returns the others that were waiting.
  std::vector<Event> StopFollowing();

  // Runs until the state machine has an outcome, and returns that.
  absl::Status Run(StateMachine& machine);
  // Must follow Run. For that long, peers that connect are told the outcome, unless that is an
  // interruption or bad input.
  void AnswerLatePeers(StateMachine& machine, std::chrono::duration<double> time);

 private:
  void KeepConnected(Redialer& redialer, const std::stop_token& stop);

  BlockingQueue<Event>& events_;
  BlockingQueue<Runtime::Task> tasks_;  // An empty one is the last.
  const Runtime runtime_;
  std::jthread background_;
  TimerThread timer_;
  std::unique_ptr<GrpcServer> server_;
  std::jthread leader_connection_;
  bool interrupted_ = false;  // A job that is all but done still finishes.
};

}  // namespace accrual
