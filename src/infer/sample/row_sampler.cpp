#include "infer/sample/row_sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardlm {

void RowSampler::penalize(const Sampling& sampling, std::span<const TokenCounts::Count> counts,
                          std::span<float> logits) {
  for (const auto& [id, bias] : sampling.logit_bias) {
    logits[id] += bias;
  }
  for (const auto& [id, in_reply] : counts) {
    logits[id] = penalized(sampling, logits[id], in_reply);
  }
}

std::optional<int32_t> RowSampler::choose(const Sampling& sampling, std::span<const float> logits,
                                          int64_t position) {
  row_.scan(logits);
  if (row_.best() == ruled_out) return std::nullopt;
  const Noise noise(sampling, position);
  if (sampling.temperature == 0) return choose_above(row_.best(), sampling, noise);
  if (sampling.top_k > 0) return choose_above(row_.reached_by(sampling.top_k), sampling, noise);
  if (sampling.top_p >= 1 && sampling.min_p > 0) {
    return choose_above(logit_below_weight(sampling.min_p, sampling.temperature), sampling, noise);
  }
  if (sampling.top_p >= 1) return choose_unfiltered(sampling.temperature, noise);
  const auto sure = choose_in_nucleus(sampling, noise);
  return sure ? *sure : choose_above(ruled_out, sampling, noise);
}

int32_t RowSampler::choose_above(float least, const Sampling& sampling, const Noise& noise) {
  row_.collect(least, candidates_);
  return draw(keep_likely(sampling, candidates_), noise);
}

std::optional<int32_t> RowSampler::choose_in_nucleus(const Sampling& sampling, const Noise& noise) {
  const std::span<const double> weights = row_.estimate_weights(sampling.temperature);
  const double wanted = sampling.top_p * std::reduce(weights.begin(), weights.end());
  const double doubt = wanted * LogitRow::estimate_error;
  for (const float least_weight : {1e-2F, 1e-3F, 1e-4F, 1e-5F}) {
    row_.collect(logit_below_weight(least_weight, sampling.temperature), candidates_);
    weigh(candidates_, row_.best(), sampling.temperature);
    const std::span<Candidate> heavy = drop_below(candidates_, least_weight);
    if (total_weight(heavy) < wanted + (2 * doubt)) continue;
    const std::span<Candidate> kept = heaviest(heavy, wanted - doubt);
    if (total_weight(kept) < wanted + doubt) break;
    return draw(drop_below(kept, sampling.min_p), noise);
  }
  return std::nullopt;
}

int32_t RowSampler::choose_unfiltered(float temperature, const Noise& noise) {
  row_.collect(row_.best(), candidates_);
  int32_t winner = candidates_.front().id;
  double best_odds = 1 / noise.of(winner);
  for (int64_t block = 0; block < std::ssize(row_.maxima()); ++block) {
    const auto needed_weight = static_cast<float>(best_odds * noise.least_in(block));
    const float least = logit_below_weight(needed_weight, temperature);
    if (row_.maxima()[block] < least) continue;
    auto id = static_cast<int32_t>(block * LogitRow::block_size);
    for (const float logit : row_.whole_block(block)) {
      Candidate candidate{id++, logit};
      if (logit < least) continue;
      weigh({&candidate, 1}, row_.best(), temperature);
      if (const double odds = candidate.score / noise.of(candidate.id); odds > best_odds) {
        best_odds = odds;
        winner = candidate.id;
      }
    }
  }
  return winner;
}

// Whatever the rounding, a logit less than this has less than that weight.
float RowSampler::logit_below_weight(float weight, float temperature) const {
  return std::nextafter(row_.best() + (temperature * std::log(0.9F * weight)), ruled_out);
}

}  // namespace shardlm
