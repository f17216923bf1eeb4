#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "server/simulation/server_disk.h"
#include "server/simulation/toy_worker.h"
#include "server/standby/standby.h"

namespace accrual::simulation {

// The real leader, followers and standbys with toy workers. Like an operator's cluster, it starts a
// process again that has died, been interrupted or replaced, or run out of disk.
class Cluster {
 public:
  struct Layout {
    int shards = 1;
    bool shared_disk = false;
    bool standbys = false;
  };

  Cluster(World& world, const ToyJob& job, const Layout& layout);

  // Returns false if the job has not finished by then.
  bool RunUntil(double time);
  const MemoryDisk& leader_disk() const { return disks_.front(); }
  bool leader_disk_was_full() const { return leader_disk_was_full_; }
  // The times that a leader has applied an update which had been applied before.
  int updates_redone() const { return updates_redone_; }
  int takeovers() const { return takeovers_; }

  ToyWorker& AddWorker();
  void InjectFault();
  void InjectWorkerFault();
  // To one server, or to its disk or one of its streams.
  void InjectServerFault();
  // A standby of shard 0 hears nothing more, and learns of that only after a while.
  void CutOffStandby();
  // Whether every shard has a standby that is ready, and no earlier fault is still to take effect.
  bool Redundant();

 private:
  // The first of each shard, and then any second.
  struct Server {
    ProcessPtr process;
    std::unique_ptr<ServerDisk> disk;
    std::unique_ptr<Runtime> runtime;
    std::shared_ptr<Terms> terms;
    std::shared_ptr<LeaderFinder> finder;  // Of its present role.
    std::unique_ptr<StateMachine> machine;
    Standby* standby = nullptr;  // If that is what the machine is.
    double disk_free_at = 0;
  };

  int ShardOf(int index) const { return index % layout_.shards; }
  MemoryDisk& DiskOf(int index) { return disks_[ShardOf(index) % disks_.size()]; }
  std::vector<std::string> AddressesOf(int shard) const;
  v1::Report::Offer OfferOf(int index) const;
  Dialer dialer() { return std::bind_front(&Cluster::Dial, this); }
  std::shared_ptr<Stream> Dial(const std::string& address, Stream::Client client);
  void Start(int index);
  void StandBy(int index);
  void BecomePrimary(int index, Takeover takeover);
  void KeepConnected(int index, const std::shared_ptr<LeaderFinder>& finder);
  void KeepTicking(int index);
  void Deliver(int index, Event event);
  void OnProgress(const ProcessPtr& leader, double fraction);
  double DrawSilence();
  void CutStreams(const ProcessPtr& process, double silence);
  void Restart(int index, double silence);
  void FillDisk(int index);
  void DamageCheckpoint(int index);

  World& world_;
  const ToyJob& job_;
  const Layout layout_;
  const double lease_seconds_;
  std::deque<MemoryDisk> disks_;
  std::vector<Server> servers_;
  std::deque<ToyWorker> workers_;
  std::vector<std::shared_ptr<Stream>> streams_;
  // Each happens at most once, since more could legitimately end the job.
  bool sent_nan_ = false;
  bool damaged_ = false;
  bool finished_ = false;
  bool leader_disk_was_full_ = false;
  double disturbed_until_ = 0;
  std::pair<ProcessPtr, double> progress_;
  int updates_redone_ = 0;
  int takeovers_ = 0;
};

}  // namespace accrual::simulation
