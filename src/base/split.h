// Deals items to ranks in consecutive shares. Nothing has to divide, and a share may be empty.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/integers.h"

namespace shardlm {

class Split {
 public:
  Split() = default;

  // Shares in proportion to `weights`. They start on multiples of `granule` if there are at least
  // as many whole granules as parts.
  static Split weighted(int64_t count, std::span<const double> weights, int64_t granule = 1);
  static Split even(int64_t count, int parts, int64_t granule = 1);
  static Split of_sizes(std::span<const int64_t> sizes);

  // Becomes of_sizes(sizes), in the memory that it has.
  void assign_sizes(std::span<const int64_t> sizes);

  int parts() const { return static_cast<int>(bounds_.size()) - 1; }
  int64_t total() const { return bounds_.back(); }
  Range share(int part) const { return {bounds_.at(part), bounds_.at(part + 1)}; }

  // The same cut with `factor` items in the place of each: heads become columns.
  Split scaled(int64_t factor) const;
  // The reverse, for shares that start on whole groups. The last group may be short.
  Split in_groups_of(int64_t size) const;

 private:
  std::vector<int64_t> bounds_{0};
};

}  // namespace shardlm
