#include "common/job.h"

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>

#include "common/files.h"
#include "common/status.h"
#include "common/yaml_writer.h"
#include "proto/rule.pb.h"

namespace accrual {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

constexpr size_t kMaxJobBytes = 1 << 20;
constexpr double kDefaultCheckpointSeconds = 30;

void SetToDefault(const Field* field, Message& message) {
  const Reflection* reflection = message.GetReflection();
  switch (field->cpp_type()) {
    case Field::CPPTYPE_INT32:
      return reflection->SetInt32(&message, field, field->default_value_int32());
    case Field::CPPTYPE_INT64:
      return reflection->SetInt64(&message, field, field->default_value_int64());
    case Field::CPPTYPE_DOUBLE:
      return reflection->SetDouble(&message, field, field->default_value_double());
    case Field::CPPTYPE_BOOL:
      return reflection->SetBool(&message, field, field->default_value_bool());
    default:
      return reflection->SetEnum(&message, field, field->default_value_enum());
  }
}

// The defaults that depend on the optimizer's type.
void FillTypeDefaults(v1::Optimizer& optimizer) {
  v1::Optimizer defaults;
  defaults.set_lr(1e-3);
  defaults.set_weight_decay(0);
  switch (optimizer.type()) {
    case v1::Optimizer::SGD:
      break;
    case v1::Optimizer::ADAMW:
      defaults.set_weight_decay(1e-2);
      [[fallthrough]];
    case v1::Optimizer::ADAM:
      defaults.set_eps(1e-8);
      break;
    case v1::Optimizer::ADAGRAD:
    case v1::Optimizer::RMSPROP:
      defaults.set_lr(1e-2);
      defaults.set_eps(optimizer.type() == v1::Optimizer::ADAGRAD ? 1e-10 : 1e-8);
      break;
    case v1::Optimizer::MUON:
      defaults.set_weight_decay(0.1);
      defaults.set_eps(1e-7);
      defaults.set_momentum(0.95);
      defaults.set_nesterov(true);
      defaults.set_adamw_lr(optimizer.has_lr() ? optimizer.lr() : defaults.lr());
      if (optimizer.ns_coefficients().empty()) {
        for (const double value : {3.4445, -4.775, 2.0315}) defaults.add_ns_coefficients(value);
      }
      break;
  }
  const v1::Optimizer::Type type = optimizer.type();
  if (optimizer.betas().empty() && (type == v1::Optimizer::ADAM || type == v1::Optimizer::ADAMW ||
                                    type == v1::Optimizer::MUON)) {
    for (const double value : {0.9, 0.999}) defaults.add_betas(value);
  }
  defaults.MergeFrom(optimizer);
  optimizer = defaults;
}

class Resolver {
 public:
  explicit Resolver(JobFile& file) : file_(file), job_(file.job) {}

  absl::Status Resolve(const std::filesystem::path& path) {
    if (!job_.has_name()) job_.set_name(path.stem().string());
    if (job_.name().find('/') != std::string::npos || job_.name() == "." || job_.name() == "..") {
      return Error("name", "names the run's folder, so it cannot hold '/' or be '.' or '..'");
    }
    RETURN_IF_ERROR(ResolveFolder(path));
    const v1::Training& training = job_.training();
    if (training.require_exact() &&
        (training.consistency() == v1::Training::ASP || !training.deterministic())) {
      return Error("training.require_exact",
                   "cannot hold under asp or `deterministic: false`; remove one of them");
    }
    ResolveTraining();
    InheritLocalOptimizer();
    job_.mutable_schedule();
    if (!job_.checkpoint().has_every_rounds() && !job_.checkpoint().has_every_seconds()) {
      job_.mutable_checkpoint()->set_every_seconds(kDefaultCheckpointSeconds);
    }
    FillTypeDefaults(*job_.mutable_optimizer());
    if (job_.has_local_optimizer()) FillTypeDefaults(*job_.mutable_local_optimizer());
    FillDefaults(job_, "");
    RETURN_IF_ERROR(CheckOptimizer(job_.optimizer(), "optimizer"));
    RETURN_IF_ERROR(CheckOptimizer(job_.local_optimizer(), "local_optimizer"));
    RETURN_IF_ERROR(CheckSchedule());
    RETURN_IF_ERROR(CheckChannels("data.mean", job_.data().mean_size()));
    RETURN_IF_ERROR(CheckChannels("data.std", job_.data().std_size()));
    WarnOfPoorSettings();
    return absl::OkStatus();
  }

 private:
  template <typename... Parts>
  absl::Status Error(std::string_view key, const Parts&... parts) const {
    return BadInput(file_.locations.Describe(key), ": ", parts...);
  }

  template <typename... Parts>
  void Warn(std::string_view key, const Parts&... parts) {
    file_.warnings.push_back(absl::StrCat(file_.locations.Describe(key), ": ", parts...));
  }

  absl::Status ResolveFolder(const std::filesystem::path& path) {
    std::error_code error;
    const std::filesystem::path folder = std::filesystem::weakly_canonical(
        std::filesystem::absolute(path, error).parent_path() / job_.folder(), error);
    if (error) return BadInput(path.string(), ": ", error.message());
    job_.set_folder((folder / "").string());
    return absl::OkStatus();
  }

  // A key of the other mode is only warned of, so that changing `consistency` alone works.
  void ResolveTraining() {
    v1::Training& training = *job_.mutable_training();
    if (training.consistency() == v1::Training::BSP) {
      if (training.has_max_staleness()) Warn("training.max_staleness", "is ignored under bsp");
      if (!training.staleness_correction()) {
        Warn("training.staleness_correction", "is ignored under bsp");
      }
      training.clear_max_staleness();
      training.clear_staleness_correction();
    } else {
      if (!training.accrue()) Warn("training.accrue", "is ignored under asp");
      training.clear_accrue();
    }
  }

  void InheritLocalOptimizer() {
    const v1::Training& training = job_.training();
    if (training.push_every() == 1 && training.push() == v1::Training::GRADIENTS) {
      if (job_.has_local_optimizer()) {
        Warn("local_optimizer", "is ignored, since `push_every: 1` takes no local steps");
      }
      job_.clear_local_optimizer();
      return;
    }
    if (job_.local_optimizer().has_type()) return;
    if (training.push() == v1::Training::DELTA && !job_.has_local_optimizer()) {
      Warn("training.push", "without a local_optimizer, the rate applies on the workers and again ",
           "on the server; for model averaging, move the settings to `local_optimizer` and use ",
           "`optimizer: {type: sgd, lr: 1}`");
    }
    v1::Optimizer local = job_.optimizer();
    if (job_.local_optimizer().betas_size() > 0) local.clear_betas();
    if (job_.local_optimizer().ns_coefficients_size() > 0) local.clear_ns_coefficients();
    local.MergeFrom(job_.local_optimizer());
    *job_.mutable_local_optimizer() = local;
  }

  // Writes defaults out, so that a stored job keeps its meaning, and drops keys of other types.
  void FillDefaults(Message& message, const std::string& prefix) {
    const Reflection* reflection = message.GetReflection();
    const Field* type_field = message.GetDescriptor()->FindFieldByName("type");
    const std::string type =
        type_field ? absl::AsciiStrToLower(reflection->GetEnum(message, type_field)->name()) : "";
    for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
      const Field* field = message.GetDescriptor()->field(i);
      const std::string key = absl::StrCat(prefix, field->name());
      const int count = field->is_repeated() ? reflection->FieldSize(message, field)
                                             : reflection->HasField(message, field);
      const auto& only_for = field->options().GetExtension(v1::rule).only_for();
      if (!only_for.empty() && !absl::c_linear_search(only_for, type)) {
        if (count > 0) Warn(key, "is ignored by ", type);
        reflection->ClearField(&message, field);
      } else if (field->message_type() != nullptr) {
        for (int item = 0; item < count; ++item) {
          FillDefaults(field->is_repeated()
                           ? *reflection->MutableRepeatedMessage(&message, field, item)
                           : *reflection->MutableMessage(&message, field),
                       key + ".");
        }
      } else if (count == 0 && field->has_default_value()) {
        SetToDefault(field, message);
      }
    }
  }

  absl::Status CheckOptimizer(const v1::Optimizer& optimizer, const std::string& key) const {
    if (optimizer.betas_size() == 1) {
      return Error(key + ".betas", "needs two values, as in [0.9, 0.999]");
    }
    if (optimizer.type() == v1::Optimizer::MUON) {
      if (optimizer.ns_coefficients_size() == 3) return absl::OkStatus();
      return Error(key + ".ns_coefficients", "needs three values");
    }
    if (optimizer.nesterov() && (optimizer.momentum() == 0 || optimizer.dampening() != 0)) {
      return Error(key + ".nesterov", "needs a momentum above 0, and no dampening");
    }
    return absl::OkStatus();
  }

  absl::Status CheckSchedule() {
    const v1::Schedule& schedule = job_.schedule();
    if (schedule.type() == v1::Schedule::STEP && !schedule.has_step_epochs()) {
      return Error("schedule.step_epochs", "is missing; give the epochs between decays");
    }
    if (schedule.warmup_epochs() > job_.training().epochs()) {
      Warn("schedule.warmup_epochs", "is longer than the job, so the full rate is never reached");
    }
    return absl::OkStatus();
  }

  absl::Status CheckChannels(std::string_view key, int count) const {
    const int channels = job_.model().input(0);
    if (count <= 1 || count == channels) return absl::OkStatus();
    return Error(key, "has ", count, " values; give one, or one for each of the ", channels,
                 " channels of model.input");
  }

  void WarnOfPoorSettings() {
    const v1::Training& training = job_.training();
    // Muon's steps do not grow with its momentum.
    const double momentum =
        job_.optimizer().type() == v1::Optimizer::MUON ? 0 : job_.optimizer().momentum();
    const bool long_pass = training.push_every() == 0 || training.push_every() >= 8;
    if (long_pass && training.push() == v1::Training::GRADIENTS && momentum > 0.6) {
      Warn("optimizer.momentum", "long passes of pushed gradients train badly under momentum ",
           momentum, "; use {lr: 0.1, momentum: 0.5} with `push_every: 8`, no momentum with ",
           "`push_every: epoch`, or `push: delta`");
    }
    if (!training.staleness_correction() && momentum > 0.6) {
      Warn("training.staleness_correction", "without it, asp often diverges under momentum ",
           momentum, "; turn it on, or lower the momentum to 0.5");
    }
  }

  JobFile& file_;
  v1::Job& job_;
};

}  // namespace

absl::StatusOr<JobFile> LoadJob(const std::filesystem::path& path,
                                const std::vector<std::string>& overrides) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, kMaxJobBytes));
  return ParseJob(text, path, overrides);
}

absl::StatusOr<JobFile> ParseJob(const std::string& text, const std::filesystem::path& path,
                                 const std::vector<std::string>& overrides) {
  JobFile file;
  ASSIGN_OR_RETURN(file.locations, ReadYaml(text, path.string(), overrides, file.job));
  RETURN_IF_ERROR(Resolver(file).Resolve(path));
  return file;
}

std::vector<std::string> JobDifferences(const v1::Job& before, const v1::Job& after) {
  std::map<std::string, std::pair<std::string, std::string>> values;
  for (const auto& [key, value] : ResultKeys(before)) values[key].first = value;
  for (const auto& [key, value] : ResultKeys(after)) values[key].second = value;
  const auto show = [](const std::string& value) { return value.empty() ? "unset" : value; };
  std::vector<std::string> differences;
  for (const auto& [key, pair] : values) {
    if (pair.first != pair.second) {
      differences.push_back(absl::StrCat(key, ": ", show(pair.first), " -> ", show(pair.second)));
    }
  }
  return differences;
}

}  // namespace accrual
