#include "server/simulation/cluster.h"

#include <absl/strings/match.h>

#include "common/base/testing.h"
#include "server/follower/follower.h"
#include "server/leader/leader.h"
#include "server/leader/run_start.h"
#include "server/output/run_folder.h"

namespace accrual::simulation {

Cluster::Cluster(World& world, const ToyJob& job, const Layout& layout)
    : world_(world),
      job_(job),
      layout_(layout),
      // A standby's limits are shares of it, and must stay above the network's delays.
      lease_seconds_(layout.standbys ? 0.6 : 0.3),
      disks_(layout.shared_disk ? 1 : layout.shards),
      servers_(static_cast<size_t>(layout.shards) * (layout.standbys ? 2 : 1)) {
  for (int index = 0; std::cmp_less(index, servers_.size()); ++index) Start(index);
}

bool Cluster::RunUntil(double time) {
  while (!finished_ && world_.now() < time && !testing::Test::HasFailure() && world_.Step()) {
  }
  for (const ToyWorker& worker : workers_) {
    const absl::Status end = worker.end().value_or(absl::OkStatus());
    EXPECT_THAT(end.message(), testing::Not(testing::HasSubstr("lost its state")));
  }
  return finished_;
}

ToyWorker& Cluster::AddWorker() {
  return workers_.emplace_back(world_, job_, dialer(), AddressesOf(0), workers_.size() + 1);
}

std::vector<std::string> Cluster::AddressesOf(int shard) const {
  std::vector<std::string> addresses;
  for (size_t index = shard; index < servers_.size(); index += layout_.shards)
    addresses.push_back(absl::StrCat(index));
  return addresses;
}

v1::Report::Offer Cluster::OfferOf(int index) const {
  v1::Report::Offer offer;
  offer.set_index(ShardOf(index));
  offer.set_count(layout_.shards);
  offer.set_address(absl::StrCat(index));
  return offer;
}

std::shared_ptr<Stream> Cluster::Dial(const std::string& address, Stream::Client client) {
  const int index = std::stoi(address);
  const ProcessPtr& process = servers_[index].process;
  if (!process || !process->alive ||
      std::max(process->cut_off_until, client.process->cut_off_until) > world_.now()) {
    return nullptr;
  }
  const auto deliver = [this, index](Event event) { Deliver(index, std::move(event)); };
  return streams_.emplace_back(
      std::make_shared<Stream>(world_, std::move(client), Stream::Server{process, deliver}));
}

void Cluster::Start(int index) {
  Server& server = servers_[index];
  server.machine.reset();
  server.standby = nullptr;
  server.process = std::make_shared<Process>();
  const auto run_at = [this, index, &server](double time, const Runtime::Task& task) {
    world_.At(time, server.process, [this, index, task] {
      if (std::optional<Event> event = task()) Deliver(index, *std::move(event));
    });
  };
  const auto background = [this, &server, run_at](const Runtime::Task& task) {
    server.disk_free_at = std::max(server.disk_free_at, world_.now()) + world_.Between(0, 0.03);
    run_at(server.disk_free_at, task);
  };
  const auto later = [this, run_at](double seconds, const Runtime::Task& task) {
    run_at(world_.now() + seconds + world_.Between(0, 0.01), task);
  };
  server.disk = std::make_unique<ServerDisk>(DiskOf(index));
  server.runtime = std::make_unique<Runtime>(
      *server.disk, [this] { return world_.now(); }, background, SIZE_MAX, later);
  v1::Term own;
  own.set_holder(1 + world_.Below(1 << 30));
  own.set_address(absl::StrCat(index));
  own.set_lease_seconds(lease_seconds_);
  server.terms = std::make_shared<Terms>(*server.runtime, ShardOf(index), own);
  if (index >= layout_.shards || HasTerms(*server.disk, ShardOf(index))) {
    StandBy(index);
  } else {
    BecomePrimary(index, {server.terms});
  }
  KeepTicking(index);
}

void Cluster::StandBy(int index) {
  Server& server = servers_[index];
  const bool asked = index >= layout_.shards;
  server.finder = std::make_shared<LeaderFinder>(
      server.process, dialer(),
      asked ? std::vector{absl::StrCat(ShardOf(index))} : std::vector<std::string>());
  auto standby = std::make_unique<Standby>(
      *server.runtime, server.terms,
      Standby::Options{.offer = OfferOf(index),
                       .asked = asked,
                       .dial = std::bind_front(&LeaderFinder::Prefer, server.finder)});
  server.standby = standby.get();
  server.machine = std::move(standby);
  KeepConnected(index, server.finder);
}

void Cluster::BecomePrimary(int index, Takeover takeover) {
  Server& server = servers_[index];
  const Runtime& runtime = *server.runtime;
  if (takeover.shard) ++takeovers_;
  server.standby = nullptr;
  server.finder = std::make_shared<LeaderFinder>(server.process, dialer(), AddressesOf(0));
  if (ShardOf(index) > 0) {
    server.machine = std::make_unique<Follower>(OfferOf(index), runtime, std::move(takeover));
    return KeepConnected(index, server.finder);
  }
  LeaderOptions options{.shards = layout_.shards, .lease_seconds = lease_seconds_};
  options.watchers.on_progress = [this, &server](const Progress& progress) {
    // One that has been replaced may still apply an update to its own memory.
    if (!server.disk->locked_out()) OnProgress(server.process, progress.fraction);
  };
  if (const std::optional<StoredRun> stored = ValueOf(FindStoredRun(runtime.disk))) {
    options.finished = stored->finished;
  } else if (!takeover.shard) {
    options.start_from = FromWeights(HostBuffer::Filled(job_.graph.size(), 0));
    options.new_run = 1 + world_.Below(1 << 30);
  }
  server.machine = std::make_unique<Leader>(job_.job, job_.graph, runtime, std::move(options),
                                            std::move(takeover));
}

// For as long as the server has that role.
void Cluster::KeepConnected(int index, const std::shared_ptr<LeaderFinder>& finder) {
  const ProcessPtr& process = servers_[index].process;
  const auto current = [this, index, finder] { return servers_[index].finder == finder; };
  const auto again = [this, index, process, finder, current] {
    world_.After(world_.Between(0, layout_.standbys ? 0.04 : 0.1), process,
                 [this, index, finder, current] {
                   if (current()) KeepConnected(index, finder);
                 });
  };
  const auto on_message = [this, index, finder, current](v1::ServerMessage message,
                                                         const HostBuffer&) {
    if (message.has_leaders()) finder->OnLeaders(message.leaders());
    if (current()) Deliver(index, event::Ordered{std::move(message)});
  };
  const auto on_end = [this, index, again, current](const absl::Status& end) {
    if (current()) Deliver(index, event::LeaderLost{end});
    if (IsLoss(end)) again();
  };
  const std::shared_ptr<Stream> stream = finder->Next({process, on_message, on_end});
  if (!stream) return again();
  Deliver(index, event::LeaderConnected{stream});
}

void Cluster::KeepTicking(int index) {
  world_.After(kTickSeconds, servers_[index].process, [this, index] {
    KeepTicking(index);
    Deliver(index, event::Tick{});
  });
}

void Cluster::Deliver(int index, Event event) {
  Server& server = servers_[index];
  server.machine->Handle(std::move(event));
  const std::optional<absl::Status> outcome = server.machine->outcome();
  if (!outcome) return;
  if (outcome->ok() && server.standby != nullptr) {
    std::optional<Takeover> takeover = server.standby->TakeOver();
    if (!takeover) return;
    std::vector<Event> events = server.standby->TakeEvents();
    BecomePrimary(index, *std::move(takeover));
    for (Event& held : events) {
      if (server.process->alive) Deliver(index, std::move(held));
    }
  } else if (outcome->ok()) {
    finished_ |= ShardOf(index) == 0;
  } else if (absl::IsCancelled(*outcome) || server.disk->locked_out() ||
             absl::StrContains(outcome->message(), "No space left")) {
    server.terms->Release();
    Restart(index, 0.01);
  } else {
    ADD_FAILURE() << "server " << index << " ended with " << *outcome;
  }
}

// A leader reports an update once for each round that it has a part of.
void Cluster::OnProgress(const ProcessPtr& leader, double fraction) {
  if (fraction < progress_.second || (fraction == progress_.second && leader != progress_.first)) {
    ++updates_redone_;
  } else {
    progress_ = {leader, fraction};
  }
}

bool Cluster::Redundant() {
  int ready = 0;
  for (const Server& server : servers_) {
    const auto status = std::make_shared<v1::JobStatus>();
    if (server.process->alive) server.machine->Handle(event::Asked{status});
    const bool serves = status->state() == "standing by" ||
                        status->state() == "following shard 0" ||
                        status->state().starts_with("training");
    // Each lists its own shard first.
    if (serves && !status->standbys().empty() && status->standbys(0).ready()) ++ready;
  }
  return std::cmp_equal(ready, servers_.size()) && world_.now() > disturbed_until_;
}

// A process that dies closes its streams. A host that dies, or a network that fails, does not.
double Cluster::DrawSilence() { return world_.Below(3) == 0 ? 1 : 0.005; }

void Cluster::CutStreams(const ProcessPtr& process, double silence) {
  for (const std::shared_ptr<Stream>& stream : streams_) {
    if (stream->Joins(process)) stream->Cut(silence);
  }
}

void Cluster::Restart(int index, double silence) {
  const ProcessPtr& process = servers_[index].process;
  if (!std::exchange(process->alive, false)) return;
  CutStreams(process, silence);
  world_.After(world_.Between(0, 0.2), nullptr, [this, index] { Start(index); });
}

void Cluster::InjectFault() {
  const int draw = world_.Below(14);
  if (draw < 5) return InjectWorkerFault();
  if (draw > 5) return InjectServerFault();
  const int index = world_.Below(static_cast<int>(servers_.size()));
  DamageCheckpoint(index);
  Restart(index, DrawSilence());
}

void Cluster::InjectWorkerFault() {
  ToyWorker& worker = workers_[workers_.size() - 1 -
                               world_.Below(std::min<int>(static_cast<int>(workers_.size()), 3))];
  Process& process = *worker.process();
  switch (world_.Below(5)) {
    case 0:
      process.alive = false;
      CutStreams(worker.process(), DrawSilence());
      break;
    case 1:
      process.frozen_until =
          std::max(process.frozen_until, world_.now() + world_.Between(0, 3 * lease_seconds_));
      break;
    case 2:
      AddWorker();
      break;
    case 3:
      worker.Repeat();
      break;
    default:
      if (!std::exchange(sent_nan_, true)) worker.PutNanInNextAnswer();
  }
}

void Cluster::InjectServerFault() {
  const int index = world_.Below(static_cast<int>(servers_.size()));
  const ProcessPtr process = servers_[index].process;
  const double silence = DrawSilence();
  const double until = world_.now() + world_.Between(0, 3 * lease_seconds_);
  disturbed_until_ = world_.now() + silence;
  switch (world_.Below(8)) {
    case 0:
      std::erase_if(streams_,
                    [](const auto& stream) { return stream.use_count() == 1 && !stream->open(); });
      if (!streams_.empty())
        streams_[world_.Below(static_cast<int>(streams_.size()))]->Cut(silence);
      break;
    case 1:
      process->frozen_until = std::max(process->frozen_until, until);
      disturbed_until_ = until + kTickSeconds;
      break;
    case 2:
      process->cut_off_until = until;
      CutStreams(process, 1);
      disturbed_until_ = std::max(until, world_.now() + 1);
      break;
    case 3:
      world_.After(0, process, [this, index] { Deliver(index, event::Interrupt{}); });
      break;
    case 4:
      FillDisk(index);
      break;
    default:
      Restart(index, silence);
  }
}

void Cluster::CutOffStandby() {
  for (size_t index = 0; index < servers_.size(); index += layout_.shards) {
    if (servers_[index].standby != nullptr) CutStreams(servers_[index].process, 0.2);
  }
}

void Cluster::FillDisk(int index) {
  MemoryDisk& disk = DiskOf(index);
  // A follower that could never write a byte looks like one on the wrong folder.
  for (int shard = 1; shard < layout_.shards; ++shard) {
    if (!DiskOf(shard).Has(absl::StrCat("checkpoints/incarnation.", shard))) return;
  }
  disk.full = true;
  leader_disk_was_full_ |= &disk == &leader_disk();
  world_.After(world_.Between(0, 0.5), nullptr, [&disk] { disk.full = false; });
  disturbed_until_ = world_.now() + 0.5;
}

void Cluster::DamageCheckpoint(int index) {
  MemoryDisk& disk = DiskOf(index);
  const CheckpointNames names = ValueOf(CheckpointStore(disk).ListAll());
  if (names.empty() || names.rbegin()->id.version == 0 || std::exchange(damaged_, true)) return;
  const CheckpointName& newest = *names.rbegin();
  const std::string rows = absl::StrCat(newest.path(), kRowFileSuffix);
  const bool in_rows = disk.Has(rows) && world_.Below(2) == 0;
  std::string& bytes = disk.files.at(in_rows ? rows : newest.path());
  bytes[world_.Below(static_cast<int>(bytes.size()))] ^= 1;
  if (!in_rows) return;
  // If the shard lived on, later checkpoints would build on that file, and none would stay good.
  for (int each = newest.shard; std::cmp_less(each, servers_.size()); each += layout_.shards)
    Restart(each, DrawSilence());
}

}  // namespace accrual::simulation
