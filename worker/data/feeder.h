#pragma once

#include <absl/status/statusor.h>

#include "kernels/buffer_cache.h"
#include "worker/data/dataset.h"

namespace accrual {

struct Batch {
  int64_t size = 0;
  Buffer* features = nullptr;
  Buffer* targets = nullptr;
};

// Cuts rows of one data set into minibatches. Every feeder gives the same bits.
class Feeder {
 public:
  virtual ~Feeder() = default;

  // `rows` must live until the last minibatch has been taken, or until Stop.
  virtual absl::Status Start(Rows rows) = 0;
  virtual bool has_next() const = 0;
  // The batch is valid until the next call.
  virtual absl::StatusOr<Batch> Next() = 0;
  virtual void Stop() = 0;
};

}  // namespace accrual
