#include "worker/data/dataset.h"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

#include "common/status.h"
#include "common/text.h"
#include "worker/data/array_file.h"

namespace accrual {
namespace {

Shape Squeeze(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// Calls `problem` on each value until it names one, and reports that with its place.
template <typename Problem>
absl::Status CheckValues(const Array& array, Problem problem) {
  std::vector<float> values(ElementCount(array.row_shape()));
  for (int64_t row = 0; row < array.rows(); ++row) {
    array.Read(row * std::ssize(values), values);
    for (const float value : values) {
      if (const std::string_view text = problem(value); !text.empty()) {
        return BadInput("row ", row, " (counting from 0) holds ", value, ", ", text);
      }
    }
  }
  return absl::OkStatus();
}

absl::Status CheckFinite(const Array& array) {
  if (array.is_integer()) return absl::OkStatus();
  return CheckValues(array, [](float value) -> std::string_view {
    return std::isfinite(value) ? "" : "which is not a finite float32; drop or fill in the row";
  });
}

absl::Status CheckFeatures(const Array& features, const Shape& input) {
  const Shape have = Squeeze(features.row_shape());
  const Shape want = Squeeze(input);
  const bool same_count = ElementCount(have) == ElementCount(want);
  // Equal counts are not enough: images with their channels last would be misread.
  if (have != want && !(same_count && (have.size() == 1 || want.size() == 1))) {
    return BadInput("its rows have shape ", FormatShape(features.row_shape()),
                    ", but model.input is ", FormatShape(input),
                    same_count ? "; put the channels first, as with x.transpose(0, 3, 1, 2)"
                               : "; make them agree");
  }
  if (features.rows() > UINT32_MAX) return BadInput("has more than 4,294,967,295 rows");
  return CheckFinite(features);
}

absl::Status CheckLabels(const Array& labels, v1::Job::Loss loss, const Shape& output) {
  const int64_t outputs = ElementCount(output);
  const Shape row = Squeeze(labels.row_shape());
  if (loss == v1::Job::CROSS_ENTROPY) {
    if (!row.empty()) {
      return BadInput("has shape ", FormatShape(labels.shape), ", but cross_entropy needs one ",
                      "class number for each row; for one-hot labels, save y.argmax(1)");
    }
    const std::string out_of_range =
        absl::StrCat("but the model's ", outputs, " outputs are the classes 0 to ", outputs - 1,
                     "; number the labels from 0, or raise the last layer's out_features");
    return CheckValues(labels, [&](float label) -> std::string_view {
      if (label != std::floor(label)) return "not a class number; for regression, use `loss: mse`";
      return label >= 0 && label < static_cast<float>(outputs) ? std::string_view() : out_of_range;
    });
  }
  if (row != Squeeze(output) && row != Squeeze({outputs})) {
    return BadInput("its rows have shape ", FormatShape(labels.row_shape()), ", but the model's ",
                    "output has ", FormatShape(output), "; this loss needs a target for each ",
                    "output, and `loss: cross_entropy` takes class numbers");
  }
  if (loss == v1::Job::MSE) return CheckFinite(labels);
  return CheckValues(labels, [](float label) -> std::string_view {
    return label >= 0 && label <= 1 ? "" : "but bce_with_logits needs labels from 0 to 1";
  });
}

uint64_t Fingerprint(const Array& array, uint64_t seed) {
  const std::string header = absl::StrCat(static_cast<int>(array.type), " ", array.big_endian, " ",
                                          FormatShape(array.shape));
  return XXH3_64bits_withSeed(array.bytes.view.data(), array.bytes.view.size(),
                              XXH3_64bits_withSeed(header.data(), header.size(), seed));
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Load(const v1::Job& job, const v1::Graph& graph,
                                      const std::filesystem::path& features,
                                      const std::optional<std::filesystem::path>& labels) {
  Dataset dataset;
  ASSIGN_OR_RETURN(dataset.features_, LoadArray(features));
  RETURN_IF_ERROR(
      Annotate(CheckFeatures(dataset.features_, ToShape(graph.input_shape())), features.string()));
  dataset.feature_count_ = ElementCount(graph.input_shape());

  if (labels) {
    ASSIGN_OR_RETURN(Array array, LoadArray(*labels));
    if (array.rows() != dataset.rows()) {
      return BadInput(features.string(), " has ", FormatCount(dataset.rows()), " rows, but ",
                      labels->string(), " has ", FormatCount(array.rows()),
                      "; name the two files of one split");
    }
    const Shape output = ToShape(graph.nodes().rbegin()->output_shape());
    RETURN_IF_ERROR(Annotate(CheckLabels(array, job.loss(), output), labels->string()));
    dataset.target_count_ = ElementCount(array.row_shape());
    dataset.labels_ = std::move(array);
  }

  const v1::Data& data = job.data();
  for (int i = 0; i < std::max({1, data.mean_size(), data.std_size()}); ++i) {
    const double mean = data.mean().empty() ? 0 : data.mean(i % data.mean_size());
    const double std = data.std().empty() ? 1 : data.std(i % data.std_size());
    dataset.scalings_.push_back(
        {static_cast<float>(data.scale() / std), static_cast<float>(-mean / std)});
  }
  return dataset;
}

v1::DataInfo Dataset::Describe() const {
  v1::DataInfo info;
  info.set_rows(rows());
  info.set_fingerprint(Fingerprint(features_, labels_ ? Fingerprint(*labels_, 0) : 0));
  return info;
}

void Dataset::Gather(Rows rows, float* features, float* targets) const {
  const size_t per_scaling = feature_count_ / scalings_.size();
  for (const int64_t row : rows) {
    features_.Read(row * feature_count_, std::span(features, feature_count_));
    for (const Scaling scaling : scalings_) {
      for (float& value : std::span(features, per_scaling)) {
        value = value * scaling.factor + scaling.shift;
      }
      features += per_scaling;
    }
    if (labels_) {
      labels_->Read(row * target_count_, std::span(targets, target_count_));
      targets += target_count_;
    }
  }
}

absl::StatusOr<Dataset> LoadSplit(const v1::Job& job, const v1::Graph& graph,
                                  std::string_view split,
                                  const std::optional<std::filesystem::path>& root) {
  const v1::Data::Source& source = split == "train" ? job.data().train() : job.data().validation();
  const auto load = [&]() -> absl::StatusOr<Dataset> {
    ASSIGN_OR_RETURN(const auto start, root ? *root : ExpandPath(job.data().root(), job.folder()));
    ASSIGN_OR_RETURN(const auto features, ExpandPath(source.features(), start));
    ASSIGN_OR_RETURN(const auto labels, ExpandPath(source.labels(), start));
    return Dataset::Load(job, graph, features, labels);
  };
  return Annotate(load(), absl::StrCat("data.", split));
}

absl::StatusOr<JobData> LoadJobData(const v1::Job& job, const v1::Graph& graph,
                                    const std::optional<std::filesystem::path>& root) {
  ASSIGN_OR_RETURN(Dataset train, LoadSplit(job, graph, "train", root));
  JobData data{std::move(train), std::nullopt};
  if (job.data().has_validation()) {
    ASSIGN_OR_RETURN(data.validation, LoadSplit(job, graph, "validation", root));
  }
  return data;
}

}  // namespace accrual
