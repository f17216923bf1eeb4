#include "server/simulation/toy_worker.h"

#include <absl/strings/str_cat.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "common/base/random.h"
#include "common/base/testing.h"
#include "common/job/job.h"
#include "common/job/tables.h"
#include "common/net/row_messages.h"
#include "common/tensor/sum_tree.h"

namespace accrual::simulation {
namespace {

v1::ClientMessage Hello() {
  v1::ClientMessage message;
  message.mutable_hello()->set_protocol_version(v1::PROTOCOL_VERSION);
  return message;
}

}  // namespace

ToyJob::ToyJob(uint64_t seed) {
  uint64_t draws = 0;
  const auto pick = [&](const std::vector<std::string>& choices) {
    return choices[RandomBits(seed, draws++) % choices.size()];
  };
  const std::string mode = pick({"bsp", "bsp", "bsp, accrue: false", "asp", "asp, max_staleness: 0",
                                 "asp, max_staleness: 2"});
  counts = RandomBits(seed, draws++) % 4 < (mode.starts_with("asp") ? 3 : 1);
  settings = {
      absl::StrCat("training={epochs: 2, slots: ", pick({"2", "3", "4", "5"}),
                   ", batch_size: ", pick({"1", "2", "3"}), ", consistency: ", mode,
                   counts ? ", reduction: sum, staleness_correction: false}" : "}"),
      absl::StrCat("optimizer={decay_biases_and_norms: false, ",
                   counts ? pick({"lr: 1", "lr: 1, clip_norm: 1000"})
                          : pick({"lr: 0.1, momentum: 0.9", "type: adam, lr: 0.1, clip_norm: 0.5",
                                  "type: muon, lr: 0.1, ns_steps: 1, clip_norm: 0.5"}),
                   "}"),
      "checkpoint=" + pick({"{every_rounds: 1}", "{every_rounds: 3}", "{every_seconds: 0.1}"}),
      "data.partition=disjoint_contiguous",
      "data.validation=" + pick({"null", "{features: x, labels: y}"})};
  if (!counts) settings.emplace_back("schedule={type: cosine}");
  if (settings[4] != "data.validation=null") {
    settings.push_back("training.validate_every=" + pick({"null", "2", "5"}));
  }
  const int table_count = RandomBits(seed, draws++) % 2 == 0 ? 0 : (counts ? 1 : 2);
  for (int i = 0; !counts && i < table_count; ++i) {
    settings.push_back(absl::StrCat(
        "tables.e", i, "={optimizer: {lr: 0.1, weight_decay: 0.1, type: ",
        pick({"sgd", "adagrad", "rowwise_adagrad", "sparse_adam"}), "}, min_count: ",
        pick({"1", "2"}), pick({"", ", evict_after_rounds: 1", ", evict_after_rounds: 4"}), "}"));
  }
  settings.push_back("training.audit=" + pick({"0.01", "0.3", "1"}));
  job = ValueOf(ParseJob(kTestJob, "job", settings)).job;

  for (int i = 0; i < kTensors; ++i) {
    v1::Parameter& tensor = *graph.add_parameters();
    tensor.set_name(absl::StrCat("t", i));
    tensor.set_offset(graph.size());
    if (i % 2 == 0) tensor.add_shape(2);
    tensor.add_shape(i % 2 == 0 ? kTensorSize / 2 : kTensorSize);
    graph.set_size(graph.size() + kTensorSize);
  }
  for (int i = 0; i < table_count; ++i) {
    v1::Table& table = *graph.add_tables();
    table.set_name(absl::StrCat("e", i));
    table.set_dim(counts ? 1 : 5);
    table.set_init(counts ? 0 : 1);
  }
  EXPECT_TRUE(ResolveTables(job, graph).ok());
}

Lookup ToyJob::LookupOf(const v1::Assignment& assignment, int table) {
  std::vector<int64_t> keys;
  for (const uint32_t row : assignment.rows()) keys.push_back(table == 0 ? row : row % 7);
  return Lookup(keys);
}

RowSet ToyJob::ComputeRows(const v1::Assignment& assignment, const RowSet& pulled) const {
  RowSet rows;
  for (const auto& [index, list] : pulled) {
    const v1::Table& table = graph.tables(index);
    const Lookup lookup = LookupOf(assignment, index);
    std::vector<float> values(static_cast<size_t>(assignment.rows_size()) * table.dim());
    lookup.Spread(table, list.values.data(), values.data(), table.dim());
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = counts ? -1 : values[i] + RandomUniform(assignment.seed(), i);
    rows[index] = lookup.Collect(table, values.data(), table.dim(), assignment.share());
  }
  return rows;
}

HostBuffer ToyJob::Compute(const v1::Assignment& assignment, const HostBuffer& weights) const {
  HostBuffer gradient = HostBuffer::Filled(weights.size(), 0);
  for (size_t start = 0; start < weights.size(); start += kTensorSize) {
    for (const uint32_t row : assignment.rows()) {
      const float other = weights.data()[(start + row + kTensorSize + 1) % weights.size()];
      gradient.data()[start + row] =
          assignment.share() *
          (counts ? -1 : other + RandomUniform(assignment.seed(), start + row));
    }
  }
  return gradient;
}

// A lease whose weights have come.
struct ToyWorker::Work {
  v1::Lease lease;
  HostBuffer weights;
  std::vector<RowSet> pulled = {};  // By assignment.
  int pulls_left = 0;
};

struct ToyWorker::Session {
  v1::Seat seat;
  // By shard.
  std::vector<std::shared_ptr<Stream>> streams;
  std::vector<std::deque<HostBuffer>> parts;
  std::deque<v1::Lease> leases;
  int64_t version = -1;
  HostBuffer weights;
  // By id: whose pull it is, and where its values go.
  std::map<int64_t, std::pair<std::shared_ptr<Work>, std::vector<RowSlice>>> pulls;
  int64_t next_pull = 0;
};

ToyWorker::ToyWorker(World& world, const ToyJob& job, Dialer dial, std::vector<std::string> leaders,
                     int number)
    : world_(world),
      job_(job),
      plan_(job.job, ToyJob::kRows),
      dial_(std::move(dial)),
      number_(number),
      name_(absl::StrCat("toy ", number)),
      finder_(process_, dial_, std::move(leaders)),
      seconds_per_slot_(world.Below(5) == 0 ? 0.1 : 0.02),
      lanes_free_at_(1 + world.Below(2)) {
  Join();
}

void ToyWorker::Join() {
  session_ = std::make_shared<Session>();
  const auto on_message = [this, weak = std::weak_ptr(session_)](v1::ServerMessage message,
                                                                 HostBuffer weights) {
    OnMessage(weak.lock(), 0, std::move(message), std::move(weights));
  };
  const auto leader =
      finder_.Next({process_, on_message, [this](const absl::Status& end) { OnEnd(end); }});
  if (!leader) return world_.After(0.1, process_, [this] { Join(); });
  session_->streams = {leader};
  v1::ClientMessage hello = Hello();
  hello.mutable_hello()->set_run(run_);
  hello.mutable_hello()->set_process(number_);
  hello.mutable_hello()->set_name(name_);
  hello.mutable_hello()->set_host(name_);
  leader->Send(hello);
}

void ToyWorker::OnEnd(const absl::Status& status) {
  for (const auto& stream : session_->streams) stream->Cancel();
  session_.reset();
  if (IsLoss(status)) return world_.After(0.01, process_, [this] { Join(); });
  end_ = status;
}

void ToyWorker::OnMessage(const std::shared_ptr<Session>& session, int shard,
                          v1::ServerMessage message, HostBuffer weights) {
  if (!session) return;
  if (message.has_leaders()) finder_.OnLeaders(message.leaders());
  if (message.has_welcome()) {
    v1::ClientMessage reply;
    v1::Ready& ready = *reply.mutable_ready();
    ready.set_lanes(static_cast<int>(lanes_free_at_.size()));
    ready.add_platforms("toy");
    ready.mutable_train()->set_rows(ToyJob::kRows);
    if (job_.job.data().has_validation())
      ready.mutable_validation()->set_rows(ToyJob::kValidationRows);
    session->streams[0]->Send(reply);
  }
  if (message.has_seat()) TakeSeat(session, message.seat());
  for (v1::Lease& lease : *message.mutable_leases()) session->leases.push_back(std::move(lease));
  if (message.has_pulled()) OnPulled(message.pulled());
  if (weights) session->parts[shard].push_back(std::move(weights));
  StartLeases();
}

void ToyWorker::TakeSeat(const std::shared_ptr<Session>& session, const v1::Seat& seat) {
  session->seat = seat;
  session->parts.resize(seat.shards_size());
  v1::ClientMessage hello = Hello();
  hello.mutable_hello()->set_incarnation(seat.incarnation());
  hello.mutable_hello()->set_worker(seat.worker());
  const std::weak_ptr weak = session;
  const auto on_end = [weak](const absl::Status& end) {
    if (const auto own = weak.lock(); own && IsLoss(end)) own->streams[0]->Cancel();
  };
  for (int shard = 1; shard < seat.shards_size(); ++shard) {
    const auto on_message = [this, weak, shard](v1::ServerMessage message, HostBuffer weights) {
      OnMessage(weak.lock(), shard, std::move(message), std::move(weights));
    };
    const auto follower = dial_(seat.shards(shard).address(), {process_, on_message, on_end});
    if (!follower) return session->streams[0]->Cancel();
    session->streams.emplace_back(follower)->Send(hello);
  }
}

void ToyWorker::StartLeases() {
  Session& session = *session_;
  for (; !session.leases.empty(); session.leases.pop_front()) {
    const v1::Lease& lease = session.leases.front();
    if (lease.version() != session.version) {
      if (std::ranges::any_of(session.parts, &std::deque<HostBuffer>::empty)) return;
      session.version = lease.version();
      session.weights = HostBuffer::Allocate(job_.graph.size());
      for (const v1::Shard& shard : session.seat.shards()) {
        std::deque<HostBuffer>& parts = session.parts[shard.index()];
        std::ranges::copy(parts.front().span(), session.weights.data() + shard.begin());
        parts.pop_front();
      }
    }
    if (lease.version() > 0) run_ = session.seat.run();
    if (job_.counts) CheckWeights(lease, session.weights);
    Pull(std::make_shared<Work>(lease, session.weights));
  }
}

void ToyWorker::Pull(const std::shared_ptr<Work>& work) {
  for (const v1::Assignment& assignment : work->lease.assignments()) {
    RowSet& rows = work->pulled.emplace_back();
    for (int table = 0; table < job_.graph.tables_size(); ++table) {
      rows[table].ids = ToyJob::LookupOf(assignment, table).ids();
      rows[table].values =
          HostBuffer::Allocate(rows[table].ids.size() * job_.graph.tables(table).dim());
    }
    for (const v1::Shard& shard : session_->seat.shards()) {
      ForEachRowMessage(
          rows, Buckets().Part(shard.index(), shard.count()), [&](const auto& slices) {
            v1::ClientMessage message;
            v1::Pull& pull = *message.mutable_pull();
            pull.set_id(session_->next_pull++);
            pull.set_version(work->lease.version());
            pull.set_training(work->lease.kind() == v1::Lease::TRAIN);
            for (const RowSlice& slice : slices) *pull.add_rows() = slice.ToMessage(false);
            session_->pulls[pull.id()] = {work, slices};
            ++work->pulls_left;
            // A slow worker asks when another may have answered its lease.
            world_.After(
                world_.Between(0, seconds_per_slot_), process_,
                [stream = session_->streams[shard.index()], message] { stream->Send(message); });
          });
    }
  }
  if (work->pulls_left == 0) Run(*work);
}

void ToyWorker::OnPulled(const v1::Pulled& pulled) {
  const auto [work, slices] = session_->pulls.at(pulled.id());
  session_->pulls.erase(pulled.id());
  absl::Cord::CharIterator bytes = pulled.values().char_begin();
  for (const RowSlice& slice : slices) TakeFloats(bytes, slice.values.span());
  if (--work->pulls_left == 0) Run(*work);
}

void ToyWorker::Run(const Work& work) {
  double& free_at = *std::ranges::min_element(lanes_free_at_);
  free_at = std::max(free_at, world_.now()) +
            work.lease.assignments_size() * seconds_per_slot_ * world_.Between(0.5, 1.5);
  world_.At(free_at, process_, [this, weak = std::weak_ptr(session_), answer = Compute(work)] {
    if (weak.expired()) return;
    latest_ = answer;
    Push(answer);
  });
}

void ToyWorker::CheckWeights(const v1::Lease& lease, const HostBuffer& weights) const {
  const std::span<const float> counts = weights.span();
  ASSERT_TRUE(std::ranges::equal(counts.subspan(ToyJob::kTensorSize),
                                 counts.first(counts.size() - ToyJob::kTensorSize)))
      << "the shards sent different versions";
  const v1::Training& training = job_.job.training();
  if (training.consistency() == v1::Training::ASP && !training.has_max_staleness()) return;
  const int64_t done = lease.round() - training.max_staleness() - 1;
  if (lease.kind() != v1::Lease::TRAIN || done < 0) return;
  for (int slot = 0; slot < plan_.SlotsIn(done); ++slot) {
    const v1::Assignment assignment = plan_.Assign(done, slot);
    for (const uint32_t row : assignment.rows()) {
      ASSERT_GT(counts[row], plan_.EpochOf(done))
          << "round " << lease.round() << " began without slot " << slot << " of round " << done;
    }
  }
}

// The rows count as the weights do. Training under ASP may see later ones, and so may a lease that
// another worker has answered, whose result must then be of no consequence.
bool ToyWorker::HasWrongRows(const Work& work) const {
  const bool may_be_later = work.lease.kind() == v1::Lease::TRAIN &&
                            job_.job.training().consistency() == v1::Training::ASP;
  bool wrong = false;
  for (const RowSet& pulled : work.pulled) {
    for (const auto& [table, list] : pulled) {
      for (size_t i = 0; i < list.ids.size(); ++i) {
        const float count = work.weights.data()[KeyOfId(list.ids[i])];
        EXPECT_GE(list.values.data()[i], count) << "a shard sent rows of an older version";
        wrong |= !may_be_later && list.values.data()[i] != count;
      }
    }
  }
  return wrong;
}

ToyWorker::Answer ToyWorker::Compute(const Work& work) {
  const v1::Lease& lease = work.lease;
  const HostBuffer& weights = work.weights;
  Answer answer;
  v1::Trailer& trailer = *answer.message.mutable_trailer();
  trailer.set_lease(lease.id());
  for (const v1::Assignment& assignment : lease.assignments()) {
    for (const uint32_t row : assignment.rows()) trailer.set_loss(trailer.loss() + row);
  }
  if (job_.counts && HasWrongRows(work)) trailer.set_loss(-1);  // The summary would show it.
  if (lease.kind() != v1::Lease::TRAIN) return answer;
  answer.slots.set_round(lease.round());
  answer.slots.set_first(lease.assignments(0).slot());
  answer.slots.set_count(lease.assignments_size());
  SumTree<HostBuffer> tree(lease.assignments_size());
  SumTree<RowSet> rows(lease.assignments_size());
  for (int i = 0; i < lease.assignments_size(); ++i) {
    rows.Add(i, 1, job_.ComputeRows(lease.assignments(i), work.pulled[i]), AddRows);
    tree.Add(i, 1, job_.Compute(lease.assignments(i), weights),
             [](const HostBuffer& left, const HostBuffer& right) {
               std::ranges::transform(left.span(), right.span(), left.data(), std::plus());
             });
  }
  answer.sum = tree.TakeSum();
  answer.rows = rows.TakeSum();
  const bool flips = flips_one_in_ > 0 && world_.Below(flips_one_in_) == 0;
  if (!flips && !put_nan_) return answer;
  const HostBuffer& values =
      answer.rows.empty() || world_.Below(2) == 0 ? answer.sum : answer.rows[0].values;
  float& value = values.data()[world_.Below(static_cast<int>(values.size()))];
  // A bit of the exponent, since the smallest changes to a zero would be flushed.
  value = std::exchange(put_nan_, false)
              ? NAN
              : std::bit_cast<float>(std::bit_cast<uint32_t>(value) ^ (1U << 24));
  return answer;
}

void ToyWorker::Push(const Answer& answer) const {
  if (!answer.sum) return session_->streams[0]->Send(answer.message);
  for (int i = 0; std::cmp_less(i, session_->streams.size()); ++i) {
    const v1::Shard& shard = session_->seat.shards(i);
    RowAssembler rows;
    HostBuffer no_loan;
    ForEachRowMessage(answer.rows, Buckets().Part(i, shard.count()), [&](const auto& slices) {
      for (const RowSlice& slice : slices)
        EXPECT_TRUE(rows.Add(slice.ToMessage(true), no_loan).ok());
    });
    session_->streams[i]->Push(answer.message, answer.slots,
                               answer.sum.Slice(shard.begin(), shard.end()), rows.Take());
  }
}

void ToyWorker::Repeat() {
  if (latest_ && session_ && !session_->parts.empty()) Push(*latest_);
}

}  // namespace accrual::simulation
