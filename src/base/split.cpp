#include "base/split.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"

namespace shardlm {

Split Split::weighted(int64_t count, std::span<const double> weights, int64_t granule) {
  const double total_weight = std::accumulate(weights.begin(), weights.end(), 0.0);
  invariant(count >= 0 && granule > 0 && total_weight > 0 && std::isfinite(total_weight) &&
                std::ranges::min(weights) >= 0,
            "a split has a count, a granule and usable weights");
  if (count / granule < std::ssize(weights)) granule = 1;

  // Rounding the running total keeps every share within one granule of its due.
  const auto granules = static_cast<double>(divide_up(count, granule));
  Split split;
  double weight_so_far = 0;
  for (const double weight : weights) {
    weight_so_far += weight;
    const int64_t bound = std::llround(granules * (weight_so_far / total_weight)) * granule;
    split.bounds_.push_back(std::min(bound, count));
  }
  return split;
}

Split Split::even(int64_t count, int parts, int64_t granule) {
  return weighted(count, std::vector<double>(parts, 1.0), granule);
}

Split Split::of_sizes(std::span<const int64_t> sizes) {
  Split split;
  split.assign_sizes(sizes);
  return split;
}

void Split::assign_sizes(std::span<const int64_t> sizes) {
  bounds_.resize(1);
  for (const int64_t size : sizes) {
    bounds_.push_back(total() + size);
  }
}

Split Split::scaled(int64_t factor) const {
  Split split = *this;
  for (int64_t& bound : split.bounds_) {
    bound *= factor;
  }
  return split;
}

Split Split::in_groups_of(int64_t size) const {
  Split split = *this;
  for (int64_t& bound : split.bounds_) {
    bound = divide_up(bound, size);
  }
  return split;
}

}  // namespace shardlm
