#include "common/net/redialer.h"

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <condition_variable>

#include "common/base/files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/address.h"

namespace accrual {
namespace {

using std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr size_t kMaxLearned = 4;

// None while the address file is missing or blank.
absl::StatusOr<std::vector<std::string>> FindAddresses(const ServerLocation& location) {
  if (location.address_file.empty()) return SplitAddresses(location.address);
  std::error_code ignored;
  if (!std::filesystem::exists(location.address_file, ignored)) return std::vector<std::string>();
  ASSIGN_OR_RETURN(const std::string text, ReadFile(location.address_file, 1024));
  return Annotate(SplitAddresses(absl::StripAsciiWhitespace(text)), location.address_file.string());
}

void Sleep(std::chrono::milliseconds time, const std::stop_token& stop) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, time, [] { return false; });
}

}  // namespace

absl::StatusOr<std::vector<std::string>> SplitAddresses(std::string_view text) {
  std::vector<std::string> addresses = absl::StrSplit(text, ',', absl::SkipEmpty());
  for (const std::string& address : addresses) RETURN_IF_ERROR(ParseAddress(address).status());
  return addresses;
}

void LearnedAddresses::Prefer(const std::string& address) {
  if (!ParseAddress(address).ok()) return;
  const std::lock_guard lock(mutex_);
  std::erase(addresses_, address);
  addresses_.insert(addresses_.begin(), address);
  if (addresses_.size() > kMaxLearned) addresses_.pop_back();
}

std::vector<std::string> LearnedAddresses::Get() const {
  const std::lock_guard lock(mutex_);
  return addresses_;
}

// A server that turns it away must not keep it from the others.
std::vector<std::string> Redialer::InOrder(const std::vector<std::string>& given) {
  std::vector<std::string> addresses = learned_->Get();
  for (const std::string& address : given) {
    if (!absl::c_linear_search(addresses, address)) addresses.push_back(address);
  }
  if (addresses.empty()) return addresses;
  if (std::exchange(first_, addresses.front()) != addresses.front()) useless_ = 0;
  std::ranges::rotate(addresses, addresses.begin() + static_cast<int>(useless_ % addresses.size()));
  return addresses;
}

absl::StatusOr<std::unique_ptr<Connection>> Redialer::Next(const std::stop_token& stop) {
  const std::string place = location_.address_file.empty()
                                ? location_.address
                                : "the address in " + location_.address_file.string();
  std::string cause;
  while (true) {
    if (pause_ > 0ms && steady_clock::now() - since_ > patience_) {
      return absl::DeadlineExceededError(absl::StrCat(
          "found no server at ", place, " within ", FormatDuration(patience_.count()), cause,
          "; check the address and the server's --listen, or raise --connect-timeout"));
    }
    Sleep(std::exchange(pause_, std::min(pause_ * 2 + 10ms, 250ms)), stop);
    if (stop.stop_requested()) return absl::CancelledError("interrupted");
    ASSIGN_OR_RETURN(const std::vector<std::string> given, FindAddresses(location_));
    // Only what the user gave is explained. A learned address may have gone to another job.
    const std::string explained = given.empty() ? "" : given.front();
    auto connection = DialAny(InOrder(given), explained, options_, stop);
    if (connection.ok()) ++useless_;
    if (!absl::IsUnavailable(connection.status())) return connection;
    if (!given.empty())
      cause = absl::StripPrefix(connection.status().message(), NoServer(explained, "").message());
    if (patience_ < kForEver && !std::exchange(said_waiting_, true)) {
      spdlog::info("waiting up to {} for the server at {}", FormatDuration(patience_.count()),
                   Printable(place + cause));
    }
  }
}

void Redialer::Renew() {
  since_ = steady_clock::now();
  pause_ = 0ms;
  said_waiting_ = false;
  useless_ = 0;
}

void StandbyWatch::OnLeaders(const v1::Leaders& leaders) {
  redialer_.learned()->Prefer(leaders.standby());
  redialer_.learned()->Prefer(leaders.primary());
  if (std::exchange(standby_, leaders.standby()) == leaders.standby()) return;
  thread_ = {};
  if (standby_.empty()) return;
  thread_ = std::jthread(
      [this, standby = standby_](const std::stop_token& stop) { Watch(standby, stop); });
}

void StandbyWatch::Watch(const std::string& standby, const std::stop_token& stop) const {
  for (; !stop.stop_requested(); Sleep(500ms, stop)) {
    const auto dialled = DialAny({standby}, "", {redialer_.options().credentials}, stop);
    if (!dialled.ok()) continue;
    Connection& connection = **dialled;
    const std::stop_callback cancel(stop, [&] { connection.Cancel(); });
    v1::ClientMessage hello;
    hello.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
    hello.mutable_hello()->set_watch(true);
    connection.Send(std::move(hello));
    for (v1::ServerMessage message; connection.Receive(message);) {
    }
    if (!connection.Finish().ok()) continue;
    redialer_.learned()->Prefer(standby);
    return primary_.Cancel();
  }
}

}  // namespace accrual
