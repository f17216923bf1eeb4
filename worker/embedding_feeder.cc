#include "worker/embedding_feeder.h"

#include <algorithm>

#include "common/base/status.h"

namespace accrual {

EmbeddingFeeder::EmbeddingFeeder(const Dataset& dataset, int64_t batch_size, const v1::Graph& graph,
                                 const RowSource& source, Buffer& output, Device& device,
                                 BufferCache& cache)
    : Feeder(dataset, batch_size),
      graph_(graph),
      source_(source),
      dim_(graph.tables(0).dim()),
      width_(graph.tables_size() * dim_ + dataset.feature_count()),
      features_(output),
      host_features_(device.AllocateHost(batch_size * width_)),
      host_targets_(device.AllocateHost(batch_size * dataset.target_count())),
      targets_(cache, host_targets_.bytes().size()),
      keys_(batch_size * graph.tables_size()),
      numbers_(batch_size * dataset.feature_count()) {}

EmbeddingFeeder::~EmbeddingFeeder() { features_.Release().IgnoreError(); }

absl::Status EmbeddingFeeder::Start(const Selection& selection) {
  rest_ = selection.rows;
  seed_ = selection.seed;
  return absl::OkStatus();
}

absl::StatusOr<Batch> EmbeddingFeeder::Next() {
  const Rows rows = NextRows();
  rest_ = rest_.subspan(rows.size());
  dataset_.GatherKeys(rows, keys_.data());
  lookups_.clear();
  RowSet pulled;
  for (int table = 0; table < graph_.tables_size(); ++table) {
    pulled[table].ids =
        lookups_.emplace_back(std::span(keys_).subspan(table * rows.size(), rows.size())).ids();
  }
  RETURN_IF_ERROR(source_(pulled));

  RETURN_IF_ERROR(features_.Release());
  RETURN_IF_ERROR(targets_.Release());
  float* features = host_features_.data();
  for (const auto& [table, list] : pulled) {
    lookups_[table].Spread(graph_.tables(table), list.values.data(), features + table * dim_,
                           width_);
  }
  if (const size_t count = dataset_.feature_count(); count > 0) {
    RETURN_IF_ERROR(dataset_.Gather(rows, seed_, scratch_, numbers_.data()));
    for (size_t row = 0; row < rows.size(); ++row) {
      std::copy_n(&numbers_[row * count], count, features + (row + 1) * width_ - count);
    }
  }
  dataset_.GatherTargets(rows, host_targets_.data());
  RETURN_IF_ERROR(features_.Borrow(features, rows.size() * width_ * sizeof(float)));
  RETURN_IF_ERROR(
      targets_.Borrow(host_targets_.data(), rows.size() * dataset_.target_count() * sizeof(float)));
  return Batch{std::ssize(rows), &features_, &targets_};
}

RowSet EmbeddingFeeder::Collect(const float* gradient, float factor) const {
  RowSet rows;
  for (int table = 0; table < graph_.tables_size(); ++table) {
    rows[table] =
        lookups_[table].Collect(graph_.tables(table), gradient + table * dim_, width_, factor);
  }
  return rows;
}

RowSource SourceOf(const v1::Graph& graph, const RowSet& tables) {
  return [&graph, &tables](RowSet& rows) {
    for (auto& [table, list] : rows) {
      const RowList& stored = tables.at(table);
      const size_t dim = graph.tables(table).dim();
      list.values = HostBuffer::Filled(list.ids.size() * dim, 0);
      for (size_t i = 0; i < list.ids.size(); ++i) {
        const auto found = std::ranges::lower_bound(stored.ids, list.ids[i]);
        if (found == stored.ids.end() || *found != list.ids[i]) continue;
        std::copy_n(stored.values.data() + (found - stored.ids.begin()) * dim, dim,
                    list.values.data() + i * dim);
      }
    }
    return absl::OkStatus();
  };
}

}  // namespace accrual
