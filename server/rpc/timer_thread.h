#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <thread>

namespace accrual {

// Runs each task once its time has come. Those that are left at its end never run.
class TimerThread {
 public:
  // Any thread may call it.
  void After(double seconds, std::function<void()> task) {
    const auto delay = duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    const std::lock_guard lock(mutex_);
    tasks_.emplace(Clock::now() + delay, std::move(task));
    changed_.notify_one();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [&] { return !tasks_.empty(); }) && !stop.stop_requested()) {
      const Clock::time_point due = tasks_.begin()->first;
      if (Clock::now() < due) {
        changed_.wait_until(lock, stop, due, [&] { return tasks_.begin()->first < due; });
        continue;
      }
      const std::function<void()> task = std::move(tasks_.extract(tasks_.begin()).mapped());
      lock.unlock();
      task();
      lock.lock();
    }
  }

  std::mutex mutex_;  // Guards tasks_.
  std::condition_variable_any changed_;
  std::multimap<Clock::time_point, std::function<void()>> tasks_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace accrual
