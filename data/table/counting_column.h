#pragma once

#include <absl/container/flat_hash_set.h>

#include <cstdint>
#include <string_view>

namespace accrual {

// Finds out whether a column only numbers its rows. Where the rows were ever sorted by
// their label, such a column gives the label away.
class CountingColumn {
 public:
  // The name is empty without a header.
  explicit CountingColumn(std::string_view name);

  // For each row in turn. A count may start again in each file.
  void Note(double value, bool starts_file);

  // False once the values so far rule that out.
  bool possible() const { return possible_; }
  // Whether its values are consecutive whole numbers in any order, or, if it has an id's name, all
  // different.
  bool Counts() const;
  // Whether it has a name such as "Id", "row" or "PassengerId".
  bool has_id_name() const { return has_id_name_; }
  // Whether it has a name such as "user_id", and so its numbers are probably no quantities.
  bool names_things() const { return names_things_; }
  bool starts_at_0_or_1() const { return least_ == 0 || least_ == 1; }

 private:
  bool names_things_;
  bool has_id_name_;
  bool possible_ = true;
  bool in_order_ = true;  // Each is one more than the one before it in its file.
  int64_t rows_ = 0;
  int64_t steps_ = 0;
  int64_t last_ = 0;
  int64_t least_ = INT64_MAX;
  int64_t most_ = INT64_MIN;
  uint64_t hashes_ = 0;  // Their sum, which does not depend on the order.
  bool all_different_;
  absl::flat_hash_set<int64_t> seen_;  // The first ids.
};

}  // namespace accrual
