// A sum of f32 terms that is the same in whichever order, and in whichever groups, they are added.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <numeric>

namespace shardlm {

// Terms of one exponent share a bin, where f64 adds 2^29 of them without rounding.
class ExactSum {
 public:
  void add(float term) { bins_[(std::bit_cast<uint32_t>(term) >> 23U) & 0xFFU] += term; }

  ExactSum& operator+=(const ExactSum& other) {
    for (size_t bin = 0; bin < bins_.size(); ++bin) {
      bins_[bin] += other.bins_[bin];
    }
    return *this;
  }

  double total() const { return std::accumulate(bins_.begin(), bins_.end(), 0.0); }

 private:
  std::array<double, 256> bins_{};
};

}  // namespace shardlm
