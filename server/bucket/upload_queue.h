#pragma once

#include <absl/status/status.h>

#include <chrono>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <thread>
#include <variant>
#include <vector>

#include "server/bucket/change.h"
#include "server/bucket/remote_folder.h"

namespace accrual {

// Makes changes in a bucket, in order, on a thread of its own. It repeats one that fails for as
// long as it runs. It calls no callback with its lock held.
class UploadQueue {
 public:
  using Waiter = std::function<void(absl::Status)>;
  using Task = std::function<absl::Status()>;

  struct Options {
    std::chrono::milliseconds patience;  // Of a waiter.
    absl::Status locked_out;
    std::function<void()> on_tick;  // About every second.
  };

  // `remote` must outlive it.
  UploadQueue(RemoteFolder& remote, Options options);
  ~UploadQueue();

  // Drops an earlier change of the name, unless a checkpoint, a copy or a waiter counts on it. So
  // an outage does not pile up every best model.
  void Add(Change change);
  // For a file that has grown. A write of it that is still waiting gets the new size.
  void Extend(Change change);
  void Add(Task task);
  // As Disk::WhenStored. It may call `waiter` at once.
  void Notify(Waiter waiter);

  // Of the last change of that name that is yet to be made.
  std::optional<Change::Kind> Pending(std::string_view name) const;
  // Set once it has been locked out or stopped. It then takes nothing more.
  absl::Status end() const;
  // Returns the changes that it has not made.
  std::vector<Change> Stop();

 private:
  using Step = std::variant<Change, Task, Waiter>;
  using Steps = std::list<Step>;

  void Run();
  void Push(Step step);  // Needs the lock.
  // The first step that the thread has not begun. Needs the lock.
  Steps::iterator FirstWaiting() {
    return std::next(steps_.begin(), busy_ || failing_since_ ? 1 : 0);
  }
  void FailWaiters(const absl::Status& reason, std::unique_lock<std::mutex>& lock);
  void OnFailure(const absl::Status& failure, std::unique_lock<std::mutex>& lock);

  RemoteFolder& remote_;
  const Options options_;
  mutable std::mutex mutex_;  // Guards all but the thread.
  std::condition_variable changed_;
  Steps steps_;
  bool busy_ = false;  // With the first step.
  std::optional<std::chrono::steady_clock::time_point> failing_since_;
  absl::Status end_;
  std::jthread thread_;
};

}  // namespace accrual
