#include "data/scaling.h"

#include <algorithm>

#include "common/job/columns.h"
#include "common/job/preprocessing.h"

namespace accrual {
namespace {

struct Channels {
  std::vector<Scaling> scalings;
  std::vector<double> offsets;
};

Channels ChannelsOf(const v1::Data& data, const v1::Preprocessing& preprocessing) {
  const auto& means = preprocessing.mean().empty() ? data.mean() : preprocessing.mean();
  const auto& stds = preprocessing.std().empty() ? data.std() : preprocessing.std();
  const auto& left_out = preprocessing.counting_columns();
  std::vector<bool> hidden(left_out.empty() ? 0 : InputCount(preprocessing));
  if (!left_out.empty()) {
    const std::vector<ColumnInputs> columns = InputsOfColumns(preprocessing);
    for (int i = 0; i < preprocessing.columns_size(); ++i) {
      if (std::ranges::count(left_out, preprocessing.columns(i)) > 0)
        hidden[columns[i].first] = true;
    }
  }
  const int count = std::max({1, means.size(), stds.size(), static_cast<int>(hidden.size())});
  Channels channels{std::vector<Scaling>(count), std::vector<double>(count)};
  for (int i = 0; i < count; ++i) {
    if (i < std::ssize(hidden) && hidden[i]) continue;
    const double mean = means.empty() ? 0 : means[i % means.size()];
    const double std = stds.empty() ? 1 : stds[i % stds.size()];
    const bool far = preprocessing.version() > 0 && IsFarFromZero(mean, std);
    channels.scalings[i] = {static_cast<float>(data.scale() / std),
                            far ? 0 : static_cast<float>(-mean / std)};
    if (far) channels.offsets[i] = mean / data.scale();
  }
  return channels;
}

}  // namespace

std::vector<Scaling> ScalingsOf(const v1::Data& data, const v1::Preprocessing& preprocessing) {
  return ChannelsOf(data, preprocessing).scalings;
}

std::vector<double> OffsetsOf(const v1::Data& data, const v1::Preprocessing& preprocessing) {
  std::vector<double> offsets = ChannelsOf(data, preprocessing).offsets;
  if (std::ranges::count(offsets, 0) == std::ssize(offsets)) offsets.clear();
  return offsets;
}

}  // namespace accrual
