#include "server/monitoring/monitor.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <httplib.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <future>
#include <limits>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>
#include <utility>

#include "common/base/files.h"
#include "common/base/host.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/tls.h"
#include "server/monitoring/metrics.h"
#include "server/monitoring/page.h"
#include "server/monitoring/status_json.h"
#include "server/output/metrics_log.h"

namespace accrual {
namespace {

constexpr std::chrono::seconds kAnswerTimeout(5);
constexpr std::chrono::seconds kClientTimeout(2);
constexpr size_t kThreads = 32;
constexpr size_t kMaxWaiting = 64;

// Answers one request on each connection, and can cut them all. httplib's own `stop` would wait for
// a slow client, and with it the server, which holds the folder.
class HttpServer : public httplib::Server {
 public:
  void StopNow() {
    stop();
    const std::lock_guard lock(mutex_);
    stopped_ = true;
    for (const socket_t client : clients_) shutdown(client, SHUT_RDWR);
  }

 private:
  bool process_and_close_socket(socket_t client) override {
    const FileDescriptor closer(client);
    std::unique_lock lock(mutex_);
    if (stopped_) return false;
    clients_.insert(client);
    lock.unlock();
    httplib::detail::SocketStream stream(client, kClientTimeout.count(), 0, kClientTimeout.count(),
                                         0);
    std::string peer;
    int peer_port = 0;
    stream.get_remote_ip_and_port(peer, peer_port);
    bool closed = false;
    const bool answered =
        process_request(stream, peer, peer_port, "", 0, /*close_connection=*/true, closed, nullptr);
    lock.lock();
    clients_.erase(client);
    return answered;
  }

  std::mutex mutex_;  // Guards the rest.
  std::set<socket_t> clients_;
  bool stopped_ = false;
};

// Whether a drain may count on this server for its shard, and so must not take it with its twin.
class Readiness {
 public:
  // A primary that no standby could relieve for `patience` is not ready, or it would never be let
  // go.
  bool Judge(const v1::JobStatus& status, std::chrono::duration<double> patience) {
    const std::string& state = status.state();
    const auto now = std::chrono::steady_clock::now();
    const std::lock_guard lock(mutex_);
    // A primary that is too busy to answer, or is uploading its last files, is still needed.
    if (!state.empty()) {
      primary_ = !state.starts_with("waiting for its ") && state != "catching up" &&
                 state != "standing by" && state != "taking over";
    }
    const auto standby =
        std::ranges::find(status.standbys(), status.shard(), &v1::JobStatus::Standby::shard);
    const bool paired = standby != status.standbys().end() && !standby->address().empty();
    // Before the first incarnation, a standby has nothing to catch up with.
    if (!primary_ || (paired && status.incarnation() > 0)) alone_since_ = now;
    return primary_ ? now - alone_since_ <= patience : paired && standby->ready();
  }

 private:
  std::mutex mutex_;  // Guards the rest.
  bool primary_ = false;
  std::chrono::steady_clock::time_point alone_since_ = std::chrono::steady_clock::now();
};

void AnswerProbe(bool passes, std::string_view text, httplib::Response& response) {
  if (!passes) response.status = httplib::StatusCode::ServiceUnavailable_503;
  response.set_content(absl::StrCat(text, "\n"), "text/plain; charset=utf-8");
}

class HttpMonitor : public Monitor {
 public:
  HttpMonitor(std::string key, BlockingQueue<Event>& events, const MetricsWatcher& watcher)
      : key_(std::move(key)), events_(events), watcher_(watcher) {
    http_.new_task_queue = [] { return new httplib::ThreadPool(kThreads, kThreads, kMaxWaiting); };
    // Its default, SO_REUSEPORT, would let two jobs share a port in silence.
    http_.set_socket_options([](socket_t socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    });
    http_.set_read_timeout(kClientTimeout);
    http_.set_write_timeout(kClientTimeout);
    http_.set_payload_max_length(0);
    http_.set_default_headers({{"Cache-Control", "no-store"},
                               {"Referrer-Policy", "no-referrer"},
                               {"X-Content-Type-Options", "nosniff"}});
    Route("/", Access::kByKey, "text/html",
          [this](const v1::JobStatus& status) { return RenderPage(PageData(status)); });
    Route(R"(/page\.json)", Access::kByKey, "application/json",
          [this](const v1::JobStatus& status) { return DumpJson(PageData(status), -1); });
    // The rest must hold no paths and no texts of errors.
    Route("/metrics", Access::kOpen, "text/plain; version=0.0.4",
          [this](const v1::JobStatus& status) { return FormatMetrics(status, watcher_.latest()); });
    Route("/healthz", Access::kOpen, "text/plain",
          [](const v1::JobStatus& status) { return Printable(status.state()) + "\n"; });
    http_.Get("/livez", [this](const httplib::Request&, httplib::Response& response) {
      // Its last uploads come after the queue has closed.
      const bool lives = !Ask().state().empty() || events_.closed();
      AnswerProbe(lives, lives ? "alive" : "busy or stuck", response);
    });
    http_.Get("/readyz", [this](const httplib::Request& request, httplib::Response& response) {
      AnswerReadiness(request, response);
    });
  }

  ~HttpMonitor() override { http_.StopNow(); }

  bool Start(const Address& address) {
    address_ = address;
    port_ = address.port;
    if (port_ == 0) {
      port_ = http_.bind_to_any_port(address.BareHost());
    } else if (!http_.bind_to_port(address.BareHost(), port_)) {
      return false;
    }
    if (port_ < 0) return false;
    thread_ = std::jthread([this] { http_.listen_after_bind(); });
    http_.wait_until_ready();  // Before that, stop() would do nothing.
    return true;
  }

  int port() const override { return port_; }

  std::string url() const override {
    const Address reachable = {address_.IsWildcard() ? HostName() : address_.host, port_};
    return absl::StrCat("http://", reachable.ToString(), "/?key=", key_);
  }

 private:
  enum class Access : uint8_t { kOpen, kByKey };

  // A site that points its own name at 127.0.0.1 gets a browser to connect from this host, but
  // with that name in Host.
  bool IsLocal(const httplib::Request& request) const {
    const std::string host = request.get_header_value("Host");
    absl::StatusOr<Address> named = ParseAddress(host);
    if (!named.ok()) named = ParseAddress(host + ":80");
    return IsLoopbackHost(request.remote_addr) && named.ok() &&
           (IsLoopbackHost(named->BareHost()) ||
            absl::EqualsIgnoreCase(named->host, address_.host));
  }

  void Route(const std::string& pattern, Access access, const std::string& type,
             std::function<std::string(const v1::JobStatus&)> render) {
    http_.Get(pattern, [this, access, type, render = std::move(render)](
                           const httplib::Request& request, httplib::Response& response) {
      if (access == Access::kByKey && !IsLocal(request) &&
          !SameSecret(request.get_param_value("key"), key_)) {
        response.status = httplib::StatusCode::Forbidden_403;
        return response.set_content(
            "this page needs its key; open the address that `accrual status` prints\n",
            "text/plain");
      }
      const v1::JobStatus status = Ask();
      if (status.state().empty()) {
        response.status = httplib::StatusCode::ServiceUnavailable_503;
        return response.set_content("the server is busy, stuck or shutting down\n", "text/plain");
      }
      response.set_content(render(status), type + "; charset=utf-8");
    });
  }

  void AnswerReadiness(const httplib::Request& request, httplib::Response& response) {
    double patience = std::numeric_limits<double>::infinity();
    if (request.has_param("alone") &&
        !(absl::SimpleAtod(request.get_param_value("alone"), &patience) && patience >= 0)) {
      response.status = httplib::StatusCode::BadRequest_400;
      return response.set_content("alone takes a number of seconds\n", "text/plain");
    }
    const bool ready = readiness_.Judge(Ask(), std::chrono::duration<double>(patience));
    AnswerProbe(ready, ready ? "ready" : "not ready", response);
  }

  // The answer comes from the thread that trains, so it shows that the thread is responsive.
  v1::JobStatus Ask() {
    const auto answer = std::make_shared<std::promise<v1::JobStatus>>();
    std::future<v1::JobStatus> future = answer->get_future();
    events_.Push(
        event::Asked::Then([answer](const v1::JobStatus& status) { answer->set_value(status); }));
    return future.wait_for(kAnswerTimeout) == std::future_status::ready ? future.get()
                                                                        : v1::JobStatus();
  }

  nlohmann::ordered_json PageData(const v1::JobStatus& status) const {
    nlohmann::ordered_json data = watcher_.PageData();
    data["status"] = ToJson(status);
    return data;
  }

  const std::string key_;
  BlockingQueue<Event>& events_;
  const MetricsWatcher& watcher_;
  Readiness readiness_;
  HttpServer http_;
  Address address_;
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Monitor>> StartMonitor(const Address& address,
                                                      const std::string& key,
                                                      BlockingQueue<Event>& events,
                                                      const MetricsWatcher& watcher) {
  auto monitor = std::make_unique<HttpMonitor>(key, events, watcher);
  const absl::StatusOr<Address> chosen = CheckCanListen(address);
  if (chosen.ok() && monitor->Start(*chosen)) return monitor;
  return BadInput("cannot serve the monitor on ", address.ToString(), ": ",
                  chosen.ok() ? "it cannot be bound" : chosen.status().message(),
                  "; choose another address with --monitor, where port 0 picks a free one");
}

}  // namespace accrual
