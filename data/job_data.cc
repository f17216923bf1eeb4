#include "data/job_data.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

#include "common/base/status.h"
#include "common/job/columns.h"
#include "data/faults.h"
#include "data/reading.h"
#include "data/source.h"

namespace accrual {
namespace {

using SharedExamples = std::shared_ptr<const Examples>;

// It must fit in one gRPC message.
constexpr size_t kMaxPreprocessingBytes = size_t{3} << 20;

absl::StatusOr<SharedExamples> Read(const v1::Data::Source& source,
                                    const std::filesystem::path& root, Reading& reading) {
  const bool has_offsets = !OffsetsOf(reading.data(), reading.preprocessing).empty();
  reading.wide = reading.wide || has_offsets;
  ASSIGN_OR_RETURN(std::vector<Part> parts, ReadSource(source, root, reading));
  auto examples =
      std::make_shared<const Examples>(std::move(parts), reading.data(), reading.input());
  if (examples->rows() > UINT32_MAX) return BadInput("has more than 4,294,967,295 rows; use fewer");
  const v1::Data& data = reading.data();
  if (examples->sparse() != nullptr &&
      (!data.mean().empty() || data.standardize() || data.has_augment() || data.has_resize())) {
    return BadInput("sparse rows take no data.mean, standardize, resize or augment; remove them");
  }
  if (examples->sparse() != nullptr && has_offsets) {
    return BadInput(
        "sparse rows hold too few digits for this model's inputs; save them as a table");
  }
  return examples;
}

absl::StatusOr<SharedExamples> ReadSplit(bool train, const DataRoot& root, Reading& reading) {
  const v1::Data& data = reading.data();
  const auto read = [&]() -> absl::StatusOr<SharedExamples> {
    ASSIGN_OR_RETURN(const auto start,
                     root ? *root : ExpandPath(data.root(), reading.job.folder()));
    ASSIGN_OR_RETURN(SharedExamples examples,
                     Read(train ? data.train() : data.validation(), start, reading));
    if (!data.has_validation_split() || examples->rows() > 1) return examples;
    return BadInput("has one row, which cannot be split; remove data.validation_split");
  };
  return Annotate(read(), train ? "data.train" : "data.validation");
}

Dataset::Options OptionsFor(const Reading& reading) {
  return {.target_count = reading.labelled() ? reading.target_count() : 0,
          .scalings = ScalingsOf(reading.data(), reading.preprocessing),
          .offsets = OffsetsOf(reading.data(), reading.preprocessing)};
}

Dataset::Options SideOf(const Examples& examples, const Reading& reading, bool held_back) {
  Dataset::Options options = OptionsFor(reading);
  if (reading.data().has_validation_split()) {
    options.split = Split(examples.rows(), reading.data().validation_split());
    options.held_back = held_back;
  }
  return options;
}

struct Moments {
  double mean = 0;
  double deviation = 0;
};

// The mean and deviation of each channel, by Welford's method.
absl::StatusOr<std::vector<Moments>> Measure(const Dataset& rows, int64_t channels) {
  std::vector<Moments> moments(channels);
  std::vector<double> squares(channels);
  const int64_t per_channel = rows.feature_count() / channels;
  double before = 0;
  RETURN_IF_ERROR(ForEachRow(rows, [&](std::span<const float> row) {
    for (int64_t c = 0; c < channels; ++c) {
      double& mean = moments[c].mean;
      double count = before;
      for (const float value : row.subspan(c * per_channel, per_channel)) {
        const double distance = value - mean;
        mean += distance / ++count;
        squares[c] += distance * (value - mean);
      }
    }
    before += static_cast<double>(per_channel);
  }));
  for (int64_t c = 0; c < channels; ++c) moments[c].deviation = std::sqrt(squares[c] / before);
  return moments;
}

// Measures the channels that are far from zero again, in float64. If float32 rounded a table's
// values in such a channel, the table is read again first.
absl::Status MeasureFarChannels(const DataRoot& root, Reading& reading, SharedExamples& examples,
                                std::vector<Moments>& moments) {
  const auto is_far = [](const Moments& one) { return IsFarFromZero(one.mean, one.deviation); };
  if (std::ranges::none_of(moments, is_far)) return absl::OkStatus();
  const std::vector<bool>& rounded = examples->parts()[0].rounded;
  bool lost = false;
  for (size_t i = 0; i < rounded.size(); ++i) {
    lost = lost || (rounded[i] && is_far(moments[i * moments.size() / rounded.size()]));
  }
  if (lost) {
    Reading again{reading.job, reading.graph, Reading::Purpose::kScore, reading.preprocessing};
    again.wide = again.again = true;
    again.files = reading.files;
    examples.reset();
    ASSIGN_OR_RETURN(examples, ReadSplit(/*train=*/true, root, again));
    *reading.preprocessing.mutable_fill() = again.preprocessing.fill();
  }
  // Any one row lies near enough to the mean.
  Dataset::Options options = SideOf(*examples, reading, /*held_back=*/false);
  ASSIGN_OR_RETURN(const std::vector<double> first,
                   examples->ReadWide(Dataset(examples, options).ExampleOf(0)));
  for (size_t c = 0; c < moments.size(); ++c) {
    options.offsets.push_back(is_far(moments[c]) ? first[c * first.size() / moments.size()] : 0);
  }
  ASSIGN_OR_RETURN(moments, Measure(Dataset(examples, options), std::ssize(moments)));
  for (size_t c = 0; c < moments.size(); ++c) {
    moments[c].mean += options.offsets[c] * reading.data().scale();
  }
  return absl::OkStatus();
}

absl::Status Standardize(const DataRoot& root, Reading& reading, SharedExamples& examples) {
  if (examples->feature_count() == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(std::vector<Moments> moments,
                   Measure(Dataset(examples, SideOf(*examples, reading, /*held_back=*/false)),
                           reading.graph.input_shape(0)));
  if (!reading.old_rules() && examples->images() == nullptr) {
    RETURN_IF_ERROR(MeasureFarChannels(root, reading, examples, moments));
  }
  // Zeros and ones stay as they are, since a rare category would become a huge number.
  if (std::ssize(moments) == InputCount(reading.preprocessing)) {
    for (const ColumnInputs& column : InputsOfColumns(reading.preprocessing)) {
      for (int64_t i = column.is_number() ? 1 : 0; i < column.count; ++i)
        moments[column.first + i] = {0, 1};
    }
  }
  for (const auto [mean, deviation] : moments) {
    reading.preprocessing.add_mean(mean);
    reading.preprocessing.add_std(deviation > 1e-30 ? deviation : 1);
  }
  return absl::OkStatus();
}

// The statistics follow from the rows. The version is included only if it changes how they are
// read.
uint64_t NamesFingerprint(const v1::Data& data, v1::Preprocessing preprocessing) {
  if (OffsetsOf(data, preprocessing).empty()) preprocessing.clear_version();
  preprocessing.clear_mean();
  preprocessing.clear_std();
  preprocessing.clear_fill();
  const std::string bytes = preprocessing.SerializeAsString();
  return bytes.empty() ? 0 : XXH3_64bits(bytes.data(), bytes.size());
}

absl::StatusOr<Dataset> ReadValidation(const DataRoot& root, Reading reading) {
  ASSIGN_OR_RETURN(const SharedExamples examples,
                   ReadSplit(reading.data().has_validation_split(), root, reading));
  return Dataset(examples, SideOf(*examples, reading, /*held_back=*/true));
}

// If a training table has faults, but its columns are known, those of the validation data are
// reported with them. Labels are checked only if the classes are known too.
absl::Status WithValidationFaults(absl::Status faults, const DataRoot& root, const Reading& train) {
  if (train.preprocessing.fill().empty() || !train.knows_model() || !train.data().has_validation())
    return faults;
  const bool scores = train.classes() == 0 || !train.preprocessing.classes().empty();
  Reading reading{train.job, train.graph,
                  scores ? Reading::Purpose::kScore : Reading::Purpose::kPredict,
                  train.preprocessing};
  reading.again = true;
  reading.files = train.files;
  AddFault(ReadSplit(/*train=*/false, root, reading).status(), faults);
  return faults;
}

absl::Status CheckSize(v1::Preprocessing& preprocessing) {
  // A table without gaps can do without these, as it did in earlier releases.
  if (preprocessing.ByteSizeLong() > kMaxPreprocessingBytes && preprocessing.encodings().empty()) {
    preprocessing.clear_fill();
  }
  if (preprocessing.ByteSizeLong() <= kMaxPreprocessingBytes) return absl::OkStatus();
  return BadInput("data.train: the names of its classes and columns and their statistics take ",
                  "over 3 MiB; save the data as NPY, and scale it beforehand");
}

}  // namespace

absl::StatusOr<JobData> LoadJobData(const v1::Job& job, const v1::Graph& given_graph,
                                    const DataRoot& root, const JobDataOptions& how) {
  if (how.version > kPreprocessingVersion) {
    return BadInput("the run reads its data by the rules of a later release; upgrade accrual");
  }
  const v1::Data& data = job.data();
  v1::Graph made_graph;
  const v1::Graph& graph = FollowsColumns(job) && how.make_graph ? made_graph : given_graph;
  Reading reading{job, graph, Reading::Purpose::kTrain, {}, /*for_run=*/true};
  reading.trained_with = how.trained_with;
  reading.files = how.files;
  absl::Status model;
  if (&graph == &made_graph) {
    reading.on_columns = [&](const v1::Preprocessing& columns) {
      const absl::StatusOr<v1::Graph> made = how.make_graph(columns);
      made_graph = made.value_or(v1::Graph());
      return model = made.status();
    };
  }
  reading.preprocessing.set_version(how.version);
  *reading.preprocessing.mutable_classes() = data.classes();
  absl::StatusOr<SharedExamples> read = ReadSplit(/*train=*/true, root, reading);
  // A fault of the model is not the data's.
  if (!model.ok() && read.status().message().ends_with(model.message())) return model;
  if (!read.ok()) return WithValidationFaults(read.status(), root, reading);
  SharedExamples examples = *std::move(read);
  if (data.has_standardize() ? data.standardize()
                             : examples->parts()[0].is_table && !IsScaled(data)) {
    RETURN_IF_ERROR(Standardize(root, reading, examples));
  } else if (examples->images() != nullptr && !IsScaled(data)) {
    WarnOfData("data.train: pixels reach the model as 0 to 255; most models need `data.scale: ",
               "0.00392156862745098`, or `data.standardize: true`");
  }
  RETURN_IF_ERROR(CheckSize(reading.preprocessing));
  Dataset::Options options = SideOf(*examples, reading, /*held_back=*/false);
  options.augments = data.has_augment();
  options.fingerprint = NamesFingerprint(data, reading.preprocessing);
  JobData loaded{Dataset(examples, std::move(options)), std::nullopt, reading.preprocessing};
  if (data.has_validation_split()) {
    loaded.validation.emplace(examples, SideOf(*examples, reading, /*held_back=*/true));
  } else if (data.has_validation()) {
    Reading scoring{job, graph, Reading::Purpose::kScore, loaded.preprocessing, /*for_run=*/true};
    scoring.files = how.files;
    ASSIGN_OR_RETURN(loaded.validation, ReadValidation(root, std::move(scoring)));
  }
  loaded.made_graph = std::move(made_graph);
  return loaded;
}

absl::StatusOr<Dataset> LoadValidation(const v1::Job& job, const v1::Graph& graph,
                                       const v1::Preprocessing& preprocessing,
                                       const DataRoot& root) {
  return ReadValidation(root, {job, graph, Reading::Purpose::kScore, preprocessing});
}

absl::StatusOr<Dataset> LoadOtherData(const v1::Job& job, const v1::Graph& graph,
                                      const v1::Preprocessing& preprocessing,
                                      const v1::Data::Source& source, bool labelled) {
  Reading reading{job, graph, labelled ? Reading::Purpose::kScore : Reading::Purpose::kPredict,
                  preprocessing};
  ASSIGN_OR_RETURN(const SharedExamples examples, Read(source, "", reading));
  return Dataset(examples, OptionsFor(reading));
}

}  // namespace accrual
