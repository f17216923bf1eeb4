// A worker's half of the protocol. It knows no model: a Trainer computes.
#pragma once

#include <absl/status/status.h>

#include <functional>
#include <stop_token>
#include <string>

#include "client/trainer.h"
#include "common/net/redialer.h"

namespace accrual {

struct ClientOptions {
  std::string name;
  // Called as soon as the trainer fails, before the clean-up, which a broken driver could stall.
  std::function<void(const absl::Status&)> on_failure = {};
  std::stop_token stop = {};
  DialOptions dial = {};  // For the followers.
  // Tell the server why the job cannot be taken on, unless the two have one log.
  bool explain_leaving = true;
  // See StallWatch.
  std::function<void(const std::string&)> on_hang = {};
  uint64_t run = 0;  // As in Hello, for RunClient's first session.
  // RunClient sets these two.
  uint64_t process = 0;
  std::function<void(const v1::Leaders&)> on_leaders = {};
};

struct SessionEnd {
  absl::Status status;  // OK if the job has finished.
  // The stream was lost, or the server ended it for now; a new one may do.
  bool retry = false;
  // It reached all the servers that it was to.
  bool connected = false;
};

// Works over one stream to shard 0. `run` is as in Hello, and is kept up to date.
SessionEnd RunSession(Connection& leader, Trainer& trainer, const ClientOptions& options,
                      uint64_t& run);

// Works for the server, and dials it again whenever it is lost. Returns OK if the job has finished,
// kAborted if the server stopped it, kPermissionDenied if it has barred this worker, and kCancelled
// once `options.stop` is requested.
absl::Status RunClient(Redialer redialer, Trainer& trainer, const ClientOptions& options);

}  // namespace accrual
