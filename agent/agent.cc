#include "agent/agent.h"

#include <absl/strings/str_join.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>

#include "agent/host_socket.h"
#include "agent/script_runner.h"
#include "agent/script_table.h"
#include "client/session.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/job.h"

namespace accrual {
namespace {

// gRPC's default limit, which the server keeps.
constexpr size_t kMaxReadyBytes = (4 << 20) - 1024;

// Connects the table to a session for as long as that runs.
class SessionRunner : public ScriptRunner {
 public:
  SessionRunner(const std::vector<Script*>& scripts, const v1::Graph& graph, Regions& regions,
                const Callbacks& callbacks, ScriptTable& table)
      : ScriptRunner(scripts, graph, regions, NotingAnswers(callbacks, table)), table_(table) {
    table_.SetCallbacks(callbacks);
  }
  ~SessionRunner() override { table_.SetCallbacks(std::nullopt); }

  absl::Status Submit(std::vector<v1::Lease> leases,
                      const std::shared_ptr<ArrivingWeights>& weights) override {
    table_.OnLeases();
    return ScriptRunner::Submit(std::move(leases), weights);
  }

 private:
  static Callbacks NotingAnswers(Callbacks callbacks, ScriptTable& table) {
    callbacks.on_result = [push = callbacks.on_result, &table](absl::StatusOr<LeaseResult> result) {
      if (result.ok()) table.OnAnswer(result->trailer.lease());
      push(std::move(result));
    };
    return callbacks;
  }

  ScriptTable& table_;
};

class Agent : public Trainer, private ExternalModel {
 public:
  Agent(FileDescriptor socket, const AgentOptions& options)
      : options_(options), table_(std::move(socket), regions_) {}

  void Run() {
    while (const std::optional<ScriptTable::Lanes> lanes = table_.AwaitLanes()) {
      lanes_ = *lanes;
      std::vector<std::string> names;
      table_.ForEachJoin([&](const v1::ToAgent::Join& join) {
        names.push_back(join.name());
        if (run_ == 0) run_ = join.run();
      });
      const absl::Status status =
          RunClient({options_.server, options_.connect_timeout, options_.dial}, *this,
                    {.name = absl::StrJoin(names, ", "),
                     .stop = lanes_.changed,
                     .dial = options_.dial,
                     .run = run_});
      if (status.ok() || !(lanes_.changed.stop_requested() || table_.AnyFailed()))
        return table_.End(Farewell(status));
    }
  }

  absl::StatusOr<v1::Ready> Prepare(const v1::Welcome& welcome) override {
    if (!welcome.runs_scripts())
      return BadInput("the server is of an older release; upgrade servers and workers together");
    if (!move_to_.empty()) return absl::CancelledError();
    v1::Ready ready = table_.FirstJoin().ready();
    ready.set_lanes(static_cast<int>(lanes_.scripts.size()));
    // A constant is sent for all lanes if any of them may lack it.
    table_.ForEachJoin([&](const v1::ToAgent::Join& join) {
      for (int i = 0; i < ready.tensors_size(); ++i) {
        if (join.ready().tensors(i).content().sha256() != ready.tensors(i).content().sha256())
          ready.mutable_tensors(i)->mutable_content()->clear_sha256();
      }
    });
    if (ready.ByteSizeLong() <= kMaxReadyBytes) return ready;
    return BadInput("the model has too many tensors for one message; merge some");
  }

  std::unique_ptr<LeaseRunner> Start(LeaseRunner::Callbacks callbacks) override {
    return std::make_unique<SessionRunner>(lanes_.scripts, session_.graph(), regions_, callbacks,
                                           table_);
  }

  HostAllocator& allocator() const override { return regions_; }
  ExternalModel* external() override { return this; }

 private:
  v1::ScriptJob Introduce() override {
    model_file_.clear();
    for (Script* script : lanes_.scripts) script->SendLost();
    return table_.FirstJoin().script();
  }

  void OnWelcome(const v1::Welcome& welcome, bool shares_memory) override {
    *session_.mutable_job() = welcome.job();
    table_.SetLeaseSeconds(welcome.lease_seconds());
    // Otherwise each slot is pushed by itself anyway.
    const bool sums = SumsRounds(welcome.job()) &&
                      welcome.job().training().compression() == v1::Training::Compression::NONE;
    if (!sums || shares_memory || !options_.dial.share_memory || table_.serving()) return;
    const std::string name = HostSocketName();
    if (FileDescriptor listener = ListenOnHost(name); listener.valid()) {
      table_.Serve(std::move(listener));
    } else if (IsOwnSocket(name)) {
      move_to_ = name;
    }
  }

  // The same for scripts that the server would not tell apart.
  std::string HostSocketName() {
    v1::ToAgent::Join join = table_.FirstJoin();
    join.clear_name();
    join.clear_run();
    for (v1::Parameter& tensor : *join.mutable_ready()->mutable_tensors()) {
      if (tensor.has_content()) tensor.mutable_content()->Clear();
    }
    const std::string all = absl::StrCat(
        geteuid(), " ", options_.server.address, " ", options_.server.address_file.string(), " ",
        session_.job().SerializeAsString(), join.SerializeAsString());
    return absl::StrCat("accrual-", absl::Hex(XXH3_64bits(all.data(), all.size())));
  }

  absl::StatusOr<HostBuffer> InitialWeights(const v1::Graph& graph,
                                            absl::FunctionRef<void(std::string)> send) override {
    Script& script = *lanes_.scripts.front();
    HostBuffer weights = regions_.AllocateHost(graph.size());
    v1::ToScript upload;
    upload.set_task(script.BeginTask());
    *upload.mutable_upload()->mutable_graph() = graph;
    *upload.mutable_upload()->mutable_buffer() = script.Share(weights);
    script.Send(std::move(upload));
    while (std::optional<v1::ToAgent> message = script.Await(lanes_.changed)) {
      if (message->has_answer()) return weights;
      send(std::move(*message->mutable_constants()));
    }
    table_.AwaitChange();  // So that Run sees why.
    return absl::CancelledError();
  }

  void OnConstant(v1::ConstantPiece piece) override {
    v1::ToScript message;
    *message.mutable_constant() = std::move(piece);
    for (Script* script : lanes_.scripts) script->Send(message);
  }

  void OnSeat(const v1::Seat& seat) override {
    *session_.mutable_graph() = seat.graph();
    session_.set_run(run_ = seat.run());
    v1::ToScript message;
    *message.mutable_session() = session_;
    for (Script* script : lanes_.scripts) script->Send(message);
  }

  void OnModelFile(const absl::Cord& piece, const std::string& summary) override {
    summary_ = summary;
    model_file_.emplace_back().set_model_file(piece);
  }

  std::vector<v1::ToScript> Farewell(const absl::Status& status) {
    using End = v1::ToScript::End;
    std::vector<v1::ToScript> messages;
    if (status.ok()) messages = std::exchange(model_file_, {});
    if (!move_to_.empty()) {
      messages.emplace_back().set_move_to(move_to_);
      return messages;
    }
    End& end = *messages.emplace_back().mutable_end();
    end.set_kind(status.ok()                        ? End::FINISHED
                 : absl::IsAborted(status)          ? End::JOB_FAILED
                 : absl::IsDeadlineExceeded(status) ? End::NO_SERVER
                                                    : End::REFUSED);
    end.set_message(Printable(status.message()));
    end.set_summary(summary_);
    end.set_exit_code(options_.exit_code(status));
    return messages;
  }

  const AgentOptions& options_;
  mutable Regions regions_;
  ScriptTable table_;
  ScriptTable::Lanes lanes_;
  uint64_t run_ = 0;
  v1::ToScript::Session session_;
  std::vector<v1::ToScript> model_file_;
  std::string summary_;
  std::string move_to_;
};

}  // namespace

void RunAgent(FileDescriptor socket, const AgentOptions& options) {
  Agent(std::move(socket), options).Run();
}

}  // namespace accrual
