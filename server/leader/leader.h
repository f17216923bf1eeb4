#pragma once

#include <absl/status/status.h>

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "server/event.h"
#include "server/leader/incarnations.h"
#include "server/leader/worker_sessions.h"
#include "server/shard/worker_table.h"
#include "server/standby/standby_link.h"
#include "server/standby/takeover.h"

namespace accrual {

// The primary of shard 0. Has an incarnation start whenever all followers are there, stops it when
// one is lost, and ends the job. WorkerSessions handles the workers.
class Leader : public StateMachine {
 public:
  // The references must outlive the leader. The graph is empty if the first worker decides it.
  Leader(const v1::Job& job, v1::Graph graph, const Runtime& runtime, LeaderOptions options,
         Takeover takeover);

  void Handle(Event event) override;
  const std::optional<absl::Status>& outcome() const override { return outcome_; }
  bool delivering() const override { return !receiving_model_.empty(); }

 private:
  enum class Phase : uint8_t {
    kWaiting,   // For followers, or for a new run's first worker.
    kStarting,  // The followers are loading their state.
    kRunning,
  };

  RoundLoop& rounds() const { return *incarnations_.rounds(); }

  // An error from these is the sender's fault, and ends only its stream.
  absl::Status OnMessage(event::Received& received);
  absl::Status OnOffer(const std::shared_ptr<PeerStream>& stream, const v1::Report::Offer& offer);
  absl::Status OnReport(int shard, const v1::Report& report);
  void OnTick();
  void AdvanceStandby();
  void SendLeaders(PeerStream& stream) const;
  void HandleAfterEnd(const Event& event);
  void Disconnect(PeerStream& stream, const absl::Status& reason);

  // An error from these ends the job.
  absl::Status Advance();
  absl::Status Start();
  absl::Status Launch();
  absl::Status Train();

  void RollBack();
  void Stop(const absl::Status& reason);
  void End(absl::Status outcome);
  void SendModel(PeerStream& stream, bool has_constants);
  std::string State() const;
  void Describe(v1::JobStatus& status);

  const v1::Job& job_;
  const Runtime& runtime_;
  LeaderOptions options_;
  const std::shared_ptr<Terms> terms_;
  WorkerTable workers_;
  HangWatch hangs_;
  Followers followers_;
  std::map<int, int64_t> follower_terms_;  // Of their latest offers.
  Incarnations incarnations_;
  StandbyLink standby_;
  WorkerSessions sessions_;             // Open in kRunning.
  std::optional<v1::Leaders> leaders_;  // As the peers were told.
  std::set<const PeerStream*> receiving_model_;

  Phase phase_ = Phase::kWaiting;
  bool started_ = false;
  double had_followers_at_;
  double had_workers_at_;
  std::optional<absl::Status> stop_;  // The outcome, once the training has halted.
  std::optional<absl::Status> outcome_;
  absl::Status peer_outcome_;  // What peers are told of the outcome.
};

}  // namespace accrual
