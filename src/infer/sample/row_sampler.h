// Chooses a token from a whole row of logits: the one that keep_likely() and draw() would.
//
// It takes exact weights for a few tokens only, and bounds or estimates the others'. In the rare
// case that the error of that estimate could change the choice, it weighs them all.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "infer/sample/logit_row.h"
#include "infer/sample/sampling.h"
#include "infer/sample/token_counts.h"

namespace shardlm {

class RowSampler {
 public:
  // Applies logit_bias, and the penalties for the sequence's tokens.
  static void penalize(const Sampling& sampling, std::span<const TokenCounts::Count> counts,
                       std::span<float> logits);

  // Returns nothing if every logit is -infinity.
  std::optional<int32_t> choose(const Sampling& sampling, std::span<const float> logits,
                                int64_t position);

 private:
  int32_t choose_above(float least, const Sampling& sampling, const Noise& noise);
  // Returns nothing if it cannot be sure.
  std::optional<int32_t> choose_in_nucleus(const Sampling& sampling, const Noise& noise);
  int32_t choose_unfiltered(float temperature, const Noise& noise);
  float logit_below_weight(float weight, float temperature) const;

  LogitRow row_;
  std::vector<Candidate> candidates_;
};

}  // namespace shardlm
