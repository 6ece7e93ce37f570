// Quick looks at a whole row of logits, in blocks, to find the few that need a closer one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "infer/sample/sampling.h"

namespace shardlm {

class LogitRow {
 public:
  static constexpr int64_t block_size = Noise::block_size;
  // No sum of estimated weights is further from the true one than this share of the row's total.
  static constexpr double estimate_error = 1e-6;

  // The logits must last until the next call, and none may be NaN or +infinity.
  void scan(std::span<const float> logits);

  float best() const { return best_; }
  // The largest logit of each block.
  std::span<const float> maxima() const { return maxima_; }
  std::span<const float> whole_block(int64_t block) const;

  // A value that at least `count` logits reach, and not many more; or else -infinity.
  float reached_by(int64_t count);

  // The finite logits that reach `least`, in order of id.
  void collect(float least, std::vector<Candidate>& candidates) const;

  // For each block, about the sum of exp((logit - best) / temperature).
  std::span<const double> estimate_weights(float temperature);

 private:
  std::span<const float> logits_;
  // The last block, filled up with -infinity.
  std::vector<float> last_block_;
  std::vector<float> maxima_;
  std::vector<float> ranked_maxima_;
  std::vector<double> weights_;
  float best_ = 0;
};

}  // namespace shardlm
