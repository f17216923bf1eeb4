#include "server/bucket/upload_queue.h"

#include <spdlog/spdlog.h>

#include <ranges>

#include "common/base/text.h"
#include "server/bucket/run_names.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;

constexpr std::chrono::seconds kTick(1);

}  // namespace

UploadQueue::UploadQueue(RemoteFolder& remote, Options options)
    : remote_(remote), options_(std::move(options)), thread_([this] { Run(); }) {}

UploadQueue::~UploadQueue() { Stop(); }

void UploadQueue::Add(Change change) {
  const std::lock_guard lock(mutex_);
  for (auto step = steps_.end(); step != FirstWaiting();) {
    if (std::holds_alternative<Waiter>(*--step)) break;
    const auto* earlier = std::get_if<Change>(&*step);
    if (earlier == nullptr) continue;
    if (earlier->name == change.name) {
      // The steps that follow a removal may rely on it, as those of tables do on their index's.
      if (earlier->kind == Change::Kind::kRemove && std::next(step) != steps_.end()) break;
      change.creates = earlier->creates;
      steps_.erase(step);
      if (change.creates && change.kind == Change::Kind::kRemove) return;
      break;
    }
    if (earlier->from == change.name ||
        (earlier->kind == Change::Kind::kWrite && CheckpointOf(earlier->name))) {
      break;
    }
  }
  Push(std::move(change));
}

void UploadQueue::Extend(Change change) {
  const std::lock_guard lock(mutex_);
  for (auto step = steps_.end(); step != FirstWaiting();) {
    auto* earlier = std::get_if<Change>(&*--step);
    if (earlier == nullptr || earlier->name != change.name) continue;
    if (earlier->file != change.file) break;
    earlier->size = change.size;
    return;
  }
  Push(std::move(change));
}

void UploadQueue::Add(Task task) {
  const std::lock_guard lock(mutex_);
  Push(std::move(task));
}

void UploadQueue::Notify(Waiter waiter) {
  std::unique_lock lock(mutex_);
  if (end_.ok() && !steps_.empty()) return Push(std::move(waiter));
  const absl::Status status = end_;
  lock.unlock();
  waiter(status);
}

void UploadQueue::Push(Step step) {
  if (end_.ok()) steps_.push_back(std::move(step));
  changed_.notify_all();
}

std::optional<Change::Kind> UploadQueue::Pending(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  for (const Step& step : std::views::reverse(steps_)) {
    const auto* change = std::get_if<Change>(&step);
    if (change != nullptr && change->name == name) return change->kind;
  }
  return std::nullopt;
}

absl::Status UploadQueue::end() const {
  const std::lock_guard lock(mutex_);
  return end_;
}

std::vector<Change> UploadQueue::Stop() {
  std::unique_lock lock(mutex_);
  end_.Update(absl::CancelledError("the uploads have ended"));
  changed_.notify_all();
  lock.unlock();
  remote_.Stop();
  if (thread_.joinable()) thread_.join();
  lock.lock();
  FailWaiters(absl::Status(end_), lock);
  failing_since_.reset();
  std::vector<Change> left;
  for (Step& step : std::exchange(steps_, {})) {
    if (auto* change = std::get_if<Change>(&step)) left.push_back(std::move(*change));
  }
  return left;
}

void UploadQueue::Run() {
  std::unique_lock lock(mutex_);
  for (auto tick = steady_clock::now() + kTick; end_.ok();) {
    if (steady_clock::now() >= tick) {
      lock.unlock();
      options_.on_tick();
      lock.lock();
      tick = steady_clock::now() + kTick;
    } else if (steps_.empty()) {
      changed_.wait_until(lock, tick);
    } else {
      busy_ = true;
      const Step& step = steps_.front();
      lock.unlock();
      absl::Status status;
      if (const auto* change = std::get_if<Change>(&step)) status = remote_.Make(*change);
      if (const auto* task = std::get_if<Task>(&step)) status = (*task)();
      if (const auto* waiter = std::get_if<Waiter>(&step)) (*waiter)(status);
      lock.lock();
      busy_ = false;
      if (status.ok()) {
        steps_.pop_front();
        failing_since_.reset();
      } else {
        OnFailure(status, lock);
      }
    }
  }
}

void UploadQueue::OnFailure(const absl::Status& failure, std::unique_lock<std::mutex>& lock) {
  if (absl::IsAborted(failure)) {
    end_ = options_.locked_out;
    FailWaiters(options_.locked_out, lock);
    failing_since_.reset();
    return steps_.clear();
  }
  const bool first = !failing_since_;
  const steady_clock::time_point since = failing_since_.value_or(steady_clock::now());
  failing_since_ = since;
  // An upload is gone if the answer to its completion was lost, or a new holder has aborted it.
  if (!end_.ok() || (first && absl::IsNotFound(failure))) return;
  // For the first kind, the remote folder has waited already.
  if (absl::IsUnavailable(failure) || steady_clock::now() >= since + options_.patience) {
    FailWaiters(absl::UnavailableError(failure.message()), lock);
  } else if (first) {
    spdlog::warn("{}; trying again", Printable(failure.message()));
  }
  changed_.wait_for(lock, kTick, [&] { return !end_.ok(); });
}

void UploadQueue::FailWaiters(const absl::Status& reason, std::unique_lock<std::mutex>& lock) {
  std::vector<Waiter> waiters;
  steps_.remove_if([&](Step& step) {
    auto* waiter = std::get_if<Waiter>(&step);
    if (waiter != nullptr) waiters.push_back(std::move(*waiter));
    return waiter != nullptr;
  });
  lock.unlock();
  for (const Waiter& waiter : waiters) waiter(reason);
  lock.lock();
}

}  // namespace accrual
