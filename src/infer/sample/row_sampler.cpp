#include "infer/sample/row_sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

namespace shardlm {
namespace {

constexpr float largest = std::numeric_limits<float>::max();

}  // namespace

void RowSampler::penalize(const Sampling& sampling, std::span<const TokenCounts::Count> counts,
                          std::span<float> logits) {
  for (const auto& [id, bias] : sampling.logit_bias) {
    logits[id] += bias;
  }
  for (const auto& [id, in_reply] : counts) {
    const float penalty = sampling.repetition_penalty;
    const float repeated = logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty;
    const float presence = in_reply > 0 ? sampling.presence_penalty : 0;
    // An extreme penalty must not overflow: infinity less infinity has no weight.
    logits[id] = std::clamp(repeated, -largest, largest) - presence -
                 (static_cast<float>(in_reply) * sampling.frequency_penalty);
  }
}

std::optional<int32_t> RowSampler::choose(const Sampling& sampling, std::span<const float> logits,
                                          int64_t position) {
  row_.scan(logits);
  if (row_.best() == ruled_out) return std::nullopt;
  const double random = uniform(sampling, position);
  if (sampling.temperature == 0) return choose_above(row_.best(), sampling, random);
  if (sampling.top_k > 0) return choose_above(row_.reached_by(sampling.top_k), sampling, random);
  if (sampling.top_p >= 1 && sampling.min_p > 0) {
    return choose_above(logit_below_weight(sampling.min_p, sampling.temperature), sampling, random);
  }
  const auto sure = sampling.top_p < 1 ? choose_in_nucleus(sampling, random)
                                       : choose_unfiltered(sampling.temperature, random);
  return sure ? *sure : choose_above(ruled_out, sampling, random);
}

int32_t RowSampler::choose_above(float least, const Sampling& sampling, double random) {
  row_.collect(least, candidates_);
  return draw(keep_likely(sampling, candidates_), random);
}

std::optional<int32_t> RowSampler::choose_in_nucleus(const Sampling& sampling, double random) {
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
    return draw(drop_below(kept, sampling.min_p), random);
  }
  return std::nullopt;
}

std::optional<int32_t> RowSampler::choose_unfiltered(float temperature, double random) {
  const std::span<const double> weights = row_.estimate_weights(temperature);
  const double total = std::reduce(weights.begin(), weights.end());
  const double doubt = total * LogitRow::estimate_error;
  double remaining = random * total;
  int64_t block = 0;
  for (; block + 1 < std::ssize(weights) && remaining >= weights[block]; ++block) {
    remaining -= weights[block];
  }

  candidates_.clear();
  const int64_t end = std::min((block + 1) * LogitRow::block_size, std::ssize(row_.logits()));
  for (int64_t id = block * LogitRow::block_size; id < end; ++id) {
    candidates_.push_back({static_cast<int32_t>(id), row_.logits()[id]});
  }
  weigh(candidates_, row_.best(), temperature);
  for (const auto& [id, weight] : candidates_) {
    if (remaining > doubt && remaining < weight - doubt) return id;
    remaining -= weight;
  }
  return std::nullopt;
}

// Whatever the rounding, a logit less than this has less than that weight.
float RowSampler::logit_below_weight(float weight, float temperature) const {
  return std::nextafter(row_.best() + (temperature * std::log(0.9F * weight)), ruled_out);
}

}  // namespace shardlm
