// All that the client needs of the code that computes.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "client/arriving_weights.h"
#include "client/stall_watch.h"
#include "common/tensor/host_allocator.h"
#include "common/tensor/rows.h"
#include "proto/wire.pb.h"

namespace accrual {

struct LeaseResult {
  v1::Trailer trailer;
  HostBuffer contribution = {};  // Empty for a validation.
  std::string outputs = {};      // See ClientMessage.
  bool restart = false;          // What `on_bucket` has sent of it is out of date.
  RowSet rows = {};              // The gradients of the tables that it has used.
};

// Runs the leases of one session, on threads of its own.
class LeaseRunner {
 public:
  // Any of those threads may call these.
  struct Callbacks {
    // Once for each lease, or with the error that ended the thread.
    std::function<void(absl::StatusOr<LeaseResult>)> on_result;
    // Before that: the lease's contribution is final from `begin` on, which falls with each call.
    std::function<void(const v1::Lease&, const HostBuffer&, size_t begin)> on_gradient = {};
    StallWatch* watch = nullptr;
    // As on_gradient, for any elements [begin, end) that are probably final, and yet to be
    // multiplied by the trailer's factor. Empty if it would gain nothing.
    std::function<void(const v1::Lease&, const HostBuffer&, size_t begin, size_t end)> on_bucket =
        {};
    // Sends a message to shard 0.
    std::function<void(v1::ClientMessage)> tell = {};
    // Gives the rows their values for that lease, in one round trip. Fails with kCancelled once the
    // session has ended.
    std::function<absl::Status(const v1::Lease&, RowSet&)> pull = {};
  };

  // Abandons the work in hand. All weights must have come or been abandoned by then.
  virtual ~LeaseRunner() = default;

  // Leases of one kind, on one version, or a SCORE without weights. Fails if they do not fit the
  // job.
  virtual absl::Status Submit(std::vector<v1::Lease> leases,
                              const std::shared_ptr<ArrivingWeights>& weights) = 0;
};

// What else the trainer of an external model does, in the order of a session's calls.
class ExternalModel {
 public:
  virtual ~ExternalModel() = default;

  virtual v1::ScriptJob Introduce() = 0;
  // Before Prepare.
  virtual void OnWelcome(const v1::Welcome& welcome, bool shares_memory) = 0;
  // Only for a new run. Gives the constants to `send`, in pieces.
  virtual absl::StatusOr<HostBuffer> InitialWeights(const v1::Graph& graph,
                                                    absl::FunctionRef<void(std::string)> send) = 0;
  virtual void OnConstant(v1::ConstantPiece piece) = 0;
  virtual void OnSeat(const v1::Seat& seat) = 0;
  // At any time. The file is whole if the session ends well.
  virtual void OnModelFile(const absl::Cord& piece, const std::string& summary) = 0;
};

// Outlives the sessions, so that it need not load its data for each.
class Trainer {
 public:
  virtual ~Trainer() = default;

  // At the start of each session.
  virtual absl::StatusOr<v1::Ready> Prepare(const v1::Welcome& welcome) = 0;
  // The graph of the job that was prepared last, unless its model is external.
  virtual const v1::Graph& graph(const v1::Welcome& welcome) const { return welcome.graph(); }
  // For the job that was prepared last.
  virtual std::unique_ptr<LeaseRunner> Start(LeaseRunner::Callbacks callbacks) = 0;
  // Of the host memory in which it wants its weights.
  virtual HostAllocator& allocator() const = 0;
  // Null unless it brings its own model.
  virtual ExternalModel* external() { return nullptr; }
};

}  // namespace accrual
