#include "common/job/resolve.h"

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>

#include <algorithm>
#include <set>

#include "common/base/status.h"
#include "common/job/optimizer_defaults.h"
#include "common/job/yaml_writer.h"
#include "common/store/object_url.h"
#include "proto/rule.pb.h"

namespace accrual {
namespace {

using google::protobuf::Message;
using google::protobuf::Reflection;
using Field = google::protobuf::FieldDescriptor;

constexpr double kDefaultCheckpointSeconds = 30;
constexpr double kDefaultTopkFraction = 0.1;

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

class Resolver {
 public:
  explicit Resolver(JobFile& file) : file_(file), job_(file.job) {}

  absl::Status Resolve(const std::filesystem::path& path) {
    if (!job_.has_name()) job_.set_name(path.stem().string());
    if (job_.name().find('/') != std::string::npos || job_.name() == "." || job_.name() == "..") {
      return Error("name", "names the run's folder, so it cannot hold '/' or be '.' or '..'");
    }
    RETURN_IF_ERROR(ResolveFolder(path));
    if (IsExternal(job_)) {
      RETURN_IF_ERROR(CheckExternal());
    } else {
      job_.mutable_model()->clear_external();
      RETURN_IF_ERROR(CheckModel());
      RETURN_IF_ERROR(CheckData());
    }
    if (!job_.has_optimizer() && !file_.incomplete) {
      return Error("optimizer", "is missing; add it",
                   IsExternal(job_) ? ", or give accrual.join an `optimizer`" : "");
    }
    if (job_.optimizer().has_keep_state()) {
      return Error("optimizer.keep_state", "the server's optimizer always keeps its state; move ",
                   "the key to local_optimizer");
    }
    RETURN_IF_ERROR(ResolveBest());
    ResolveTraining();
    ResolveCompression();
    InheritLocalOptimizer();
    if (job_.has_local_optimizer() && !job_.local_optimizer().keep_state()) {
      job_.mutable_local_optimizer()->clear_keep_state();
    }
    RETURN_IF_ERROR(CheckUpdateRule());
    if (const auto reasons = InexactSettings(job_);
        job_.training().require_exact() && !reasons.empty()) {
      return Error("training.require_exact", "cannot hold, since ", reasons.front(),
                   "; remove one of them");
    }
    job_.mutable_schedule();
    if (!job_.checkpoint().has_every_rounds() && !job_.checkpoint().has_every_seconds()) {
      job_.mutable_checkpoint()->set_every_seconds(kDefaultCheckpointSeconds);
    }
    FillTypeDefaults(*job_.mutable_optimizer());
    if (job_.has_local_optimizer()) FillTypeDefaults(*job_.mutable_local_optimizer());
    if (IsExternal(job_)) job_.mutable_data();
    const bool endless = job_.training().has_max_updates() && !job_.training().has_epochs();
    for (int i = 0; i < job_.script().groups_size(); ++i) {
      FillTypeDefaults(*job_.mutable_script()->mutable_groups(i));
    }
    FillDefaults(job_, "");
    if (endless) job_.mutable_training()->clear_epochs();
    for (int i = 0; i < job_.script().groups_size(); ++i) {
      RETURN_IF_ERROR(CheckOptimizer(job_.script().groups(i), absl::StrCat("script.groups.", i)));
    }
    if (IsExternal(job_)) {
      job_.clear_loss();
      job_.mutable_data()->clear_scale();
    }
    RETURN_IF_ERROR(CheckOptimizer(job_.optimizer(), "optimizer"));
    RETURN_IF_ERROR(CheckOptimizer(job_.local_optimizer(), "local_optimizer"));
    RETURN_IF_ERROR(CheckSchedule());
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
    if (IsObjectUrl(job_.folder())) return absl::OkStatus();
    std::error_code error;
    const std::filesystem::path folder = std::filesystem::weakly_canonical(
        std::filesystem::absolute(path, error).parent_path() / job_.folder(), error);
    if (error) return BadInput(path.string(), ": ", error.message());
    job_.set_folder((folder / "").string());
    return absl::OkStatus();
  }

  absl::Status ResolveBest() {
    if (!IsExternal(job_) && !Validates(job_) && NeedsValidation(job_)) {
      return Error(job_.has_best() ? "best" : "training.validate_every",
                   "needs data.validation or data.validation_split; add one, or remove this");
    }
    if (job_.best().restore() && !IsExternal(job_))
      return Error("best.restore", "is for `model: external`; use best.safetensors, or --best");
    if (!job_.best().has_metric()) {
      if (job_.best().has_mode()) return Error("best.mode", "needs best.metric; add that");
      if (!job_.best().has_patience() && !job_.best().restore()) job_.clear_best();
      return absl::OkStatus();
    }
    v1::Best& best = *job_.mutable_best();
    // As the summary spells them.
    for (const std::string_view name : {"loss", "accuracy", "auc"}) {
      if (best.metric() == absl::StrCat("validation_", name)) best.set_metric(name);
      if (best.metric() != name) continue;
      if (!best.has_mode()) best.set_mode(name == "loss" ? v1::Best::MIN : v1::Best::MAX);
      return absl::OkStatus();
    }
    if (!IsExternal(job_)) return Error("best.metric", "must be loss, accuracy or auc");
    if (best.has_mode()) return absl::OkStatus();
    return Error("best.mode", "is missing; write max if a higher value is better, and else min");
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

  void ResolveCompression() {
    v1::Training& training = *job_.mutable_training();
    if (training.compression() == v1::Training::Compression::TOPK) {
      if (!training.has_topk_fraction()) training.set_topk_fraction(kDefaultTopkFraction);
    } else if (training.has_topk_fraction()) {
      Warn("training.topk_fraction", "is ignored without `compression: topk`");
      training.clear_topk_fraction();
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

  absl::Status CheckUpdateRule() const {
    const bool local = job_.has_local_optimizer();
    if (job_.local_optimizer().amsgrad()) {
      return Error("local_optimizer.amsgrad",
                   "is only for the servers' optimizer; set it to false");
    }
    if (job_.has_script() && !IsExternal(job_))
      return Error("script", "is for `model: external`; remove it");
    for (const v1::Optimizer& group : job_.script().groups()) {
      if (local || group.type() == v1::Optimizer::MUON) {
        return Error(local ? "training.push_every" : "script.groups",
                     "local passes and muon need the job's `optimizer`, with its `type`, in place "
                     "of the script's; add that");
      }
    }
    if (job_.training().has_loss_scale() && (!IsExternal(job_) || !SumsRounds(job_) || local)) {
      return Error("training.loss_scale", "needs `model: external`, bsp, `accrue: true` and no ",
                   "local passes; use those, or bfloat16, which needs no scale");
    }
    return absl::OkStatus();
  }

  // Writes defaults out, so that a stored job keeps its meaning, and drops keys of other types.
  void FillDefaults(Message& message, const std::string& prefix) {
    const Reflection* reflection = message.GetReflection();
    const Field* type_field = message.GetDescriptor()->FindFieldByName("type");
    // A table's optimizer without a type takes it from elsewhere.
    if (type_field && !type_field->has_default_value() &&
        !reflection->HasField(message, type_field)) {
      return;
    }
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
    if (schedule.warmup_epochs() > MaxEpochs(job_)) {
      Warn("schedule.warmup_epochs", "is longer than the job, so the full rate is never reached");
    }
    return absl::OkStatus();
  }

  // The user's program has the model, the loss and the data, so a key about those would do nothing.
  absl::Status CheckExternal() const {
    const auto unused = [&](std::string_view key) {
      return Error(key, "is up to your program under `model: external`; remove it");
    };
    for (const auto& [key, value] : ResultKeys(job_)) {
      const bool about_them = key.starts_with("model.") || key.starts_with("data.") ||
                              key == "loss" || key == "label_smoothing" || key == "class_weights";
      if (about_them && key != "model.external" && key != "data.partition" &&
          key != "data.shuffle" && key != "data.drop_last") {
        return unused(key);
      }
    }
    if (job_.data().has_root()) return unused("data.root");
    if (job_.training().precision() != v1::Training::FP32) return unused("training.precision");
    if (job_.training().compression() != v1::Training::Compression::TOPK) return absl::OkStatus();
    return Error("training.compression", "topk needs native workers; use bf16 or int8");
  }

  absl::Status CheckModel() const {
    const v1::Model& model = job_.model();
    if (model.has_onnx() && !model.layers().empty()) {
      return Error("model.onnx", "stands in place of model.layers; remove one of them");
    }
    if (!model.has_onnx() && model.layers().empty()) {
      return Error("model.layers", "is missing; add it, or name a file in model.onnx");
    }
    if (!model.has_onnx() && model.input().empty() && job_.data().train().path().empty())
      return Error("model.input", "is missing; add it");
    for (int i = 1; i < model.layers_size(); ++i) {
      if (!model.layers(i).has_embedding()) continue;
      return Error(absl::StrCat("model.layers.", i), "an embedding reads the table's columns, all ",
                   "of them, so it must be the first layer; move it there, or remove it");
    }
    if (!model.has_init() && !model.init_except().empty()) {
      return Error("model.init_except", "needs model.init; add that, or remove this");
    }
    if (job_.loss() != v1::Job::CROSS_ENTROPY &&
        (job_.label_smoothing() > 0 || !job_.class_weights().empty())) {
      return Error(job_.class_weights().empty() ? "label_smoothing" : "class_weights",
                   "is for `loss: cross_entropy`; remove it");
    }
    return absl::OkStatus();
  }

  absl::Status CheckSource(const v1::Data::Source& source, const std::string& key) const {
    if (!source.path().empty()) {
      if (source.features().empty() && source.labels().empty()) return absl::OkStatus();
      return Error(key + ".path", "names files that hold their own labels; remove `features` and ",
                   "`labels`, and name a table's label column in data.label");
    }
    if (!source.features().empty() && !source.labels().empty()) return absl::OkStatus();
    return Error(key + (source.features().empty() ? ".features" : ".labels"),
                 "is missing; add it, or use `path` for files that hold their own labels");
  }

  absl::Status CheckData() const {
    const v1::Data& data = job_.data();
    if (!data.has_train())
      return Error(job_.has_data() ? "data.train" : "data", "is missing; add it");
    RETURN_IF_ERROR(CheckSource(data.train(), "data.train"));
    if (data.has_validation()) RETURN_IF_ERROR(CheckSource(data.validation(), "data.validation"));
    if (data.has_validation() && data.has_validation_split()) {
      return Error("data.validation_split", "stands in place of data.validation; remove one");
    }
    if (data.standardize() && !(data.mean().empty() && data.std().empty())) {
      return Error("data.standardize", "finds data.mean and data.std itself; remove it or them");
    }
    if (std::set(data.classes().begin(), data.classes().end()).size() <
        static_cast<size_t>(data.classes_size())) {
      return Error("data.classes", "has a name twice; remove one");
    }
    for (const std::string& column : data.keep()) {
      if (std::ranges::count(data.ignore(), column) + std::ranges::count(data.label(), column) >
          0) {
        return Error("data.keep", "'", column, "' is in data.ignore or data.label too; remove one");
      }
    }
    const auto& area = data.augment().random_resized_crop();
    if (area.size() == 2 && area[0] > area[1]) {
      return Error("data.augment.random_resized_crop", "needs the smaller share of the area first");
    }
    if (!area.empty() && data.augment().has_random_crop()) {
      return Error("data.augment.random_crop", "excludes random_resized_crop; remove one");
    }
    return absl::OkStatus();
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

absl::Status ResolveJob(const std::filesystem::path& path, JobFile& file) {
  return Resolver(file).Resolve(path);
}

}  // namespace accrual
