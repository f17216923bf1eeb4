#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <map>
#include <span>
#include <vector>

#include "common/tensor/rows.h"
#include "proto/agent.pb.h"

namespace accrual {

// The tables' side of one assignment. The script knows only keys, with repeats, and a row for each.
// It lays those out in scratch memory, where its KeyedRows point.
class TaskRows {
 public:
  using Parts = google::protobuf::RepeatedPtrField<v1::KeyedRows>;

  // The graph must outlive it.
  explicit TaskRows(const v1::Graph& graph) : graph_(graph) {}

  // Writes each key's row. It calls `pull` once, unless earlier calls have brought all of them.
  absl::Status Read(const Parts& parts, const HostBuffer& scratch,
                    absl::FunctionRef<absl::Status(RowSet&)> pull);
  void Forget() { held_.clear(); }
  // Adds each distinct key's gradients, and multiplies them by `factor`.
  absl::StatusOr<RowSet> Collect(const Parts& parts, const HostBuffer& scratch, float factor);

 private:
  struct Sorted {
    std::vector<int64_t> keys;
    Lookup lookup;
  };

  absl::Status Check(const Parts& parts, const HostBuffer& scratch) const;
  const Lookup& LookupOf(const v1::KeyedRows& part, const HostBuffer& scratch);

  const v1::Graph& graph_;
  RowSet held_;
  // Each table's latest keys, which are most often those of its gradients too.
  std::map<int, Sorted> latest_;
};

}  // namespace accrual
