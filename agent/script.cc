#include "agent/script.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

namespace accrual {
namespace {

// A validation's outputs, with room to spare. Protobuf parses no more.
constexpr uint64_t kMaxMessageBytes = INT32_MAX;
// Of a script's constants, so that they do not pile up behind a slow link.
constexpr size_t kMaxWaitingPieces = 8;

bool ReadAll(int socket, void* bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(recv(socket, static_cast<char*>(bytes) + done, size - done, 0));
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

// Any descriptor goes with the first byte.
bool SendAll(int socket, std::string& bytes, int descriptor) {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  for (size_t done = 0; done < bytes.size();) {
    iovec rest{&bytes[done], bytes.size() - done};
    msghdr header{};
    header.msg_iov = &rest;
    header.msg_iovlen = 1;
    if (descriptor >= 0 && done == 0) {
      header.msg_control = control.data();
      header.msg_controllen = control.size();
      cmsghdr* rights = CMSG_FIRSTHDR(&header);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      rights->cmsg_len = CMSG_LEN(sizeof(int));
      std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(int));
    }
    const ssize_t count = TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL));
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

Script::Script(FileDescriptor socket, Regions& regions, Listener listener)
    : socket_(std::move(socket)), regions_(regions), listener_(std::move(listener)) {}

Script::~Script() {
  shutdown(socket_.get(), SHUT_RDWR);
  outbox_.Close();
  BeginTask();
}

void Script::Send(v1::ToScript message) { outbox_.Push({std::move(message)}); }

v1::Span Script::Share(const HostBuffer& buffer) {
  const std::shared_ptr<const Region> region = regions_.Find(buffer);
  const std::lock_guard lock(mutex_);
  v1::ToScript message;
  std::erase_if(shared_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    message.set_retired(entry.first);
    Send(message);
    return true;
  });
  if (shared_.try_emplace(region->id, region).second) {
    message.mutable_region()->set_id(region->id);
    message.mutable_region()->set_bytes(static_cast<int64_t>(region->bytes));
    message.mutable_region()->set_writable(region->writable);
    outbox_.Push({std::move(message), region});
  }
  v1::Span span;
  span.set_region(region->id);
  span.set_offset(buffer.data() - reinterpret_cast<const float*>(region->pages.get()));
  return span;
}

void Script::SendLost() {
  BeginTask();
  const std::lock_guard lock(mutex_);
  shared_.clear();
  v1::ToScript message;
  message.set_lost(true);
  Send(std::move(message));
}

void Script::Finish() { outbox_.Push({}); }

int64_t Script::BeginTask() {
  const std::lock_guard lock(mutex_);
  inbox_.clear();
  changed_.notify_all();
  return ++task_;
}

std::optional<v1::ToAgent> Script::Await(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [&] { return gone_ || !inbox_.empty(); });
  if (inbox_.empty() || stop.stop_requested()) return std::nullopt;
  heard_ = true;  // Its heartbeats may be waiting behind this.
  v1::ToAgent message = std::move(inbox_.front());
  inbox_.pop_front();
  changed_.notify_all();
  return message;
}

void Script::Read() {
  for (uint64_t size = 0; ReadAll(socket_.get(), &size, sizeof(size)) && size < kMaxMessageBytes;) {
    v1::ToAgent message;
    if (std::string bytes(size, '\0');
        !ReadAll(socket_.get(), bytes.data(), size) || !message.ParseFromString(bytes)) {
      break;
    }
    heard_ = true;
    if (message.task() == 0) {
      if (size > 0) listener_(std::move(message));
      continue;
    }
    std::unique_lock lock(mutex_);
    changed_.wait(lock,
                  [&] { return !message.has_constants() || inbox_.size() < kMaxWaitingPieces; });
    if (message.task() != task_) continue;
    inbox_.push_back(std::move(message));
    lock.unlock();
    changed_.notify_all();
  }
  {
    const std::lock_guard lock(mutex_);
    gone_ = true;
  }
  changed_.notify_all();
  listener_(std::nullopt);
}

void Script::Write() {
  for (Outgoing next; (next = outbox_.Pop().value_or(Outgoing{})).message; next = {}) {
    const uint64_t size = next.message->ByteSizeLong();
    std::string bytes(reinterpret_cast<const char*>(&size), sizeof(size));
    next.message->AppendToString(&bytes);
    if (!SendAll(socket_.get(), bytes, next.region ? next.region->file.get() : -1)) break;
  }
  outbox_.Close();
  shutdown(socket_.get(), SHUT_WR);
}

}  // namespace accrual
