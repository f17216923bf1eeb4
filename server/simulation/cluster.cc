#include "server/simulation/cluster.h"

#include <absl/strings/match.h>

#include "common/base/testing.h"
#include "server/leader/leader.h"
#include "server/leader/run_start.h"
#include "server/output/run_folder.h"
#include "server/shard/follower.h"

namespace accrual::simulation {
namespace {

constexpr double kLeaseSeconds = 0.3;

}  // namespace

Cluster::Cluster(World& world, const ToyJob& job, int shards, bool shared_disk)
    : world_(world), job_(job), disks_(shared_disk ? 1 : shards), shards_(shards) {
  for (int index = 0; index < shards; ++index) StartShard(index);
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

void Cluster::AddWorker() {
  workers_.emplace_back(world_, job_, [this](int shard, Stream::Client client) {
    return Dial(shard, std::move(client));
  });
}

std::shared_ptr<Stream> Cluster::Dial(int shard, Stream::Client client) {
  const ProcessPtr& process = shards_[shard].process;
  if (!process || !process->alive) return nullptr;
  const auto deliver = [this, shard](Event event) { Deliver(shard, std::move(event)); };
  return streams_.emplace_back(
      std::make_shared<Stream>(world_, std::move(client), Stream::Server{process, deliver}));
}

void Cluster::StartShard(int index) {
  Shard& shard = shards_[index];
  shard.machine.reset();
  shard.process = std::make_shared<Process>();
  const auto background = [this, index, &shard](const Runtime::Task& task) {
    shard.disk_free_at = std::max(shard.disk_free_at, world_.now()) + world_.Between(0, 0.03);
    world_.At(shard.disk_free_at, shard.process, [this, index, task] {
      if (std::optional<Event> event = task()) Deliver(index, *std::move(event));
    });
  };
  shard.runtime =
      std::make_unique<Runtime>(DiskOf(index), [this] { return world_.now(); }, background);
  shard.machine = MakeMachine(index);
  if (index > 0) KeepConnected(index);
  KeepTicking(index);
}

std::unique_ptr<StateMachine> Cluster::MakeMachine(int index) {
  const Runtime& runtime = *shards_[index].runtime;
  const int count = static_cast<int>(shards_.size());
  if (index > 0) {
    v1::Report::Offer offer;
    offer.set_index(index);
    offer.set_count(count);
    return std::make_unique<Follower>(offer, runtime);
  }
  LeaderOptions options{.shards = count, .lease_seconds = kLeaseSeconds};
  if (const std::optional<StoredRun> stored = ValueOf(FindStoredRun(runtime.disk))) {
    options.finished = stored->finished;
  } else {
    options.start_from = FromWeights(HostBuffer::Filled(job_.graph.size(), 0));
    options.new_run = 1 + world_.Below(1 << 30);
  }
  return std::make_unique<Leader>(job_.job, job_.graph, runtime, std::move(options));
}

void Cluster::KeepConnected(int index) {
  const ProcessPtr& process = shards_[index].process;
  const auto again = [this, index, process] {
    world_.After(world_.Between(0, 0.1), process, [this, index] { KeepConnected(index); });
  };
  const auto on_message = [this, index](const v1::ServerMessage& message, const HostBuffer&) {
    if (message.has_order()) Deliver(index, event::Ordered{message.order()});
  };
  const auto on_end = [this, index, again](const absl::Status& end) {
    Deliver(index, event::LeaderLost{end});
    again();
  };
  const std::shared_ptr<Stream> stream = Dial(0, {process, on_message, on_end});
  if (!stream) return again();
  Deliver(index, event::LeaderConnected{stream});
}

void Cluster::KeepTicking(int index) {
  world_.After(kTickSeconds, shards_[index].process, [this, index] {
    KeepTicking(index);
    Deliver(index, event::Tick{});
  });
}

void Cluster::Deliver(int index, Event event) {
  StateMachine& machine = *shards_[index].machine;
  machine.Handle(std::move(event));
  const std::optional<absl::Status>& outcome = machine.outcome();
  if (!outcome) return;
  if (outcome->ok()) {
    finished_ |= index == 0;
  } else if (absl::IsCancelled(*outcome) ||
             absl::StrContains(outcome->message(), "No space left")) {
    Restart(index, 0.01);
  } else {
    ADD_FAILURE() << "shard " << index << " ended with " << *outcome;
  }
}

void Cluster::Kill(const ProcessPtr& process, double silence) {
  process->alive = false;
  for (const std::shared_ptr<Stream>& stream : streams_) {
    if (stream->Joins(process)) stream->Cut(silence);
  }
}

void Cluster::Restart(int index, double silence) {
  if (!shards_[index].process->alive) return;
  Kill(shards_[index].process, silence);
  world_.After(world_.Between(0, 0.2), nullptr, [this, index] { StartShard(index); });
}

void Cluster::InjectFault() {
  const int index = world_.Below(static_cast<int>(shards_.size()));
  const ProcessPtr shard = shards_[index].process;
  ToyWorker& worker = workers_[workers_.size() - 1 -
                               world_.Below(std::min<int>(static_cast<int>(workers_.size()), 3))];
  // A process that dies closes its streams. A host that dies, or a network that fails, does not.
  const double silence = world_.Below(3) == 0 ? 1 : 0.005;
  const double frozen_until = world_.now() + world_.Between(0, 3 * kLeaseSeconds);
  switch (world_.Below(13)) {
    case 0:
      Kill(worker.process(), silence);
      break;
    case 1:
      worker.process()->frozen_until = std::max(worker.process()->frozen_until, frozen_until);
      break;
    case 2:
      AddWorker();
      break;
    case 3:
      worker.Repeat();
      break;
    case 4:
      if (!std::exchange(sent_nan_, true)) worker.PutNanInNextAnswer();
      break;
    case 5:
      std::erase_if(streams_,
                    [](const auto& stream) { return stream.use_count() == 1 && !stream->open(); });
      if (!streams_.empty())
        streams_[world_.Below(static_cast<int>(streams_.size()))]->Cut(silence);
      break;
    case 6:
      shard->frozen_until = std::max(shard->frozen_until, frozen_until);
      break;
    case 7:
      world_.After(0, shard, [this, index] { Deliver(index, event::Interrupt{}); });
      break;
    case 8:
      FillDisk(index);
      break;
    case 9:
      DamageCheckpoint(index);
      [[fallthrough]];
    default:
      Restart(index, silence);
  }
}

void Cluster::FillDisk(int index) {
  MemoryDisk& disk = DiskOf(index);
  // A follower that could never write a byte looks like one on the wrong folder.
  for (int shard = 1; std::cmp_less(shard, shards_.size()); ++shard) {
    if (!DiskOf(shard).Has(absl::StrCat("checkpoints/incarnation.", shard))) return;
  }
  disk.full = true;
  leader_disk_was_full_ |= &disk == &leader_disk();
  world_.After(world_.Between(0, 0.5), nullptr, [&disk] { disk.full = false; });
}

void Cluster::DamageCheckpoint(int index) {
  MemoryDisk& disk = DiskOf(index);
  const CheckpointNames names = ValueOf(CheckpointStore(disk).ListAll());
  if (names.empty() || names.rbegin()->id.version == 0 || std::exchange(damaged_, true)) return;
  const std::string rows = absl::StrCat(names.rbegin()->path(), kRowFileSuffix);
  std::string& bytes =
      disk.files.at(disk.Has(rows) && world_.Below(2) == 0 ? rows : names.rbegin()->path());
  bytes[world_.Below(static_cast<int>(bytes.size()))] ^= 1;
}

}  // namespace accrual::simulation
