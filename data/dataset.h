#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "data/examples.h"
#include "data/read_ahead.h"
#include "data/scaling.h"
#include "data/split.h"
#include "proto/wire.pb.h"

namespace accrual {

// One split's rows, as the model sees them. Threads may share it.
class Dataset {
 public:
  struct Options {
    int64_t target_count = 0;            // 0 for predictions.
    std::vector<Scaling> scalings = {};  // One for all, or one for each channel.
    std::vector<double> offsets = {};    // None, or as many. Subtracted before scaling.
    bool augments = false;
    std::optional<Split> split = {};
    bool held_back = false;  // Which side of the split.
    // A hash of what the rows do not contain, such as the names of their classes.
    uint64_t fingerprint = 0;
  };

  Dataset(std::shared_ptr<const Examples> examples, Options options);

  int64_t rows() const;
  int64_t feature_count() const { return examples().feature_count(); }
  // Of a table's embedded columns.
  int64_t key_count() const { return examples().key_count(); }
  int64_t target_count() const { return reader_->options.target_count; }
  std::span<const Scaling> scalings() const { return reader_->options.scalings; }
  const Examples& examples() const { return *reader_->examples; }

  // The row's number among the examples.
  int64_t ExampleOf(int64_t row) const { return reader_->ExampleOf(row); }
  // The one part, if it is an array whose rows only need scaling. Otherwise null.
  const Part* PlainPart() const;

  v1::DataInfo Describe() const;

  // Says that Gather will soon be asked for these.
  void Expect(Rows rows, uint64_t seed) const;
  // Writes the rows' scaled features, in PyTorch's order. `seed` decides their augmentation.
  absl::Status Gather(Rows rows, uint64_t seed, Examples::Scratch& scratch, float* features) const;
  void GatherTargets(Rows rows, float* targets) const;
  // Writes column by column: keys[column * rows.size() + row].
  void GatherKeys(Rows rows, int64_t* keys) const;

 private:
  // On the heap, since the threads that read ahead outlive a move.
  struct RowReader {
    std::shared_ptr<const Examples> examples;
    Options options;

    int64_t ExampleOf(int64_t row) const;
    absl::Status Read(uint32_t row, uint64_t seed, Examples::Scratch& scratch, float* out) const;
  };

  bool ReadsAhead(Rows rows) const;

  std::shared_ptr<const RowReader> reader_;
  std::unique_ptr<ReadAhead> read_ahead_;  // For image files and remote arrays.
};

// Calls `consume` with the scaled features of every row in turn.
absl::Status ForEachRow(const Dataset& dataset,
                        absl::FunctionRef<void(std::span<const float>)> consume);

}  // namespace accrual
