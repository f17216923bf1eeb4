#pragma once

#include <cstdint>
#include <vector>

#include "proto/job.pb.h"

namespace accrual {

// Which rows a slot trains on. A pure function of the job, the epoch and the slot.
class Partition {
 public:
  Partition(const v1::Job& job, int64_t rows);

  // The same in every epoch, and never more than for an earlier slot.
  int64_t SizeOf(int slot) const;
  // In the order of training.
  std::vector<uint32_t> RowsOf(int64_t epoch, int slot) const;

 private:
  int64_t DealtTo(int slot) const;

  v1::Data::Partition scheme_;
  bool shuffle_;
  int64_t seed_;
  int64_t rows_;
  int slots_;
  int64_t whole_batch_;  // Under data.drop_last, the batch size; otherwise 0.
};

}  // namespace accrual
