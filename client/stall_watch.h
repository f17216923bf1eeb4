#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <stop_token>
#include <string>
#include <thread>

#include "client/arriving_weights.h"
#include "proto/wire.pb.h"

namespace accrual {

// Holds a worker's threads to the limits of their leases. Time does not count while the process is
// suspended or traced, nor while it waits for the servers. Thread-safe.
class StallWatch {
 private:
  struct Step {
    pid_t thread;
    int64_t lease;
    double warn_seconds;
    double hang_seconds;
    ArrivingWeights* weights;
    double seconds = 0;
    bool fresh = true;  // It began after the last tick, so the time since then is not its own.
  };

 public:
  // Both are called on the watch's own thread.
  struct Callbacks {
    std::function<void(const v1::ClientMessage&)> tell;
    // Takes a message. It should end the process, since nothing else can stop the thread.
    std::function<void(const std::string&)> on_hang;
  };

  // While it lives, this thread does one step of a lease, such as an assignment.
  class Working {
   public:
    // `watch` and `weights` may be null.
    Working(StallWatch* watch, const v1::Lease& lease, ArrivingWeights* weights);
    Working(const Working&) = delete;
    Working& operator=(const Working&) = delete;
    ~Working();

   private:
    StallWatch* const watch_;
    std::list<Step>::iterator step_;
  };

  // While it lives, a server may be what holds the threads up.
  class Waiting {
   public:
    explicit Waiting(StallWatch& watch) : watch_(watch) { ++watch_.waiting_; }
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting() { --watch_.waiting_; }

   private:
    StallWatch& watch_;
  };

  explicit StallWatch(Callbacks callbacks);

  // This thread's step has moved, as to its next minibatch. Its time starts again, and so does that
  // of the others on the same weights, which in a team may be waiting for it.
  void Progress();
  // Nor does time count while `waits` says so, on the watch's thread.
  void SpareWhile(std::function<bool()> waits);

 private:
  void Run(const std::stop_token& stop);
  void Tick(double passed);

  const Callbacks callbacks_;
  std::atomic<int> waiting_ = 0;
  std::mutex mutex_;
  std::list<Step> steps_;  // Guarded by mutex_, as is the next.
  std::function<bool()> also_waits_;
  // These three belong to the watch's thread.
  v1::Stall told_;
  double seconds_since_told_ = 0;
  bool hung_ = false;
  std::jthread thread_;
};

}  // namespace accrual
