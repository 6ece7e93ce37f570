#include "infer/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace shardlm {
namespace {

constexpr auto ranks_before = [](const Candidate& left, const Candidate& right) {
  return left.score != right.score ? left.score > right.score : left.id < right.id;
};

double total_weight(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) {
    total += candidate.score;
  }
  return total;
}

// Keeps their order.
std::span<Candidate> drop_below(std::span<Candidate> candidates, double weight) {
  const auto dropped = std::ranges::remove_if(
      candidates, [&](const Candidate& candidate) { return candidate.score < weight; });
  return candidates.first(candidates.size() - dropped.size());
}

// The fewest candidates that together have `share` of the weight.
std::span<Candidate> nucleus(std::span<Candidate> candidates, double share) {
  const double total = total_weight(candidates);
  // All those below this weight fit in the excluded share together, so they need no sorting.
  const double negligible = (1 - share) * total / static_cast<double>(candidates.size());
  candidates = drop_below(candidates, negligible);
  std::ranges::sort(candidates, ranks_before);

  size_t count = 1;
  for (double kept = candidates[0].score; count < candidates.size() && kept < share * total;) {
    kept += candidates[count++].score;
  }
  return candidates.first(count);
}

// The finalizer of SplitMix64.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

double uniform(uint64_t seed, int64_t position) {
  constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
  const uint64_t bits =
      mix(mix(seed + golden_ratio) + (golden_ratio * static_cast<uint64_t>(position)));
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

}  // namespace

int64_t deciding_candidates(const Sampling& sampling) {
  const bool has_penalty = sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
                           sampling.frequency_penalty != 0;
  if (has_penalty) return 0;
  return sampling.temperature == 0 ? 1 : sampling.top_k;
}

void penalize(const Sampling& sampling, std::span<const float> logits,
              std::span<const int32_t> tokens, int64_t prompt_length,
              std::vector<Candidate>& candidates) {
  candidates.resize(logits.size());
  for (int32_t id = 0; id < std::ssize(logits); ++id) {
    candidates[id] = {id, logits[id]};
  }

  const auto repeated = [&](int32_t id) {
    const float penalty = sampling.repetition_penalty;
    // An extreme penalty must not overflow: infinity less infinity has no weight.
    constexpr float largest = std::numeric_limits<float>::max();
    return std::clamp(logits[id] < 0 ? logits[id] * penalty : logits[id] / penalty, -largest,
                      largest);
  };
  // Assigning, where subtracting would do it again, applies a penalty once for each id.
  const auto reply = tokens.subspan(prompt_length);
  for (const int32_t id : tokens.first(prompt_length)) {
    candidates[id].score = repeated(id);
  }
  for (const int32_t id : reply) {
    candidates[id].score = repeated(id) - sampling.presence_penalty;
  }
  for (const int32_t id : reply) {
    candidates[id].score -= sampling.frequency_penalty;
  }
}

std::span<Candidate> keep_likely(const Sampling& sampling, std::span<Candidate> candidates) {
  const int64_t top_k = sampling.temperature == 0 ? 1 : sampling.top_k;
  if (top_k > 0) {
    const auto kept = candidates.first(std::min(top_k, std::ssize(candidates)));
    std::ranges::partial_sort(candidates, candidates.begin() + std::ssize(kept), ranks_before);
    candidates = kept;
  }

  const float best = std::ranges::min(candidates, ranks_before).score;
  for (Candidate& candidate : candidates) {
    candidate.score =
        candidate.score == best ? 1 : std::exp((candidate.score - best) / sampling.temperature);
  }
  if (sampling.top_p < 1) candidates = nucleus(candidates, sampling.top_p);
  return drop_below(candidates, std::max(sampling.min_p, std::numeric_limits<float>::min()));
}

int32_t draw(std::span<const Candidate> weighted, uint64_t seed, int64_t position) {
  double remaining = uniform(seed, position) * total_weight(weighted);
  for (const Candidate& candidate : weighted) {
    remaining -= candidate.score;
    if (remaining < 0) return candidate.id;
  }
  return weighted.back().id;
}

}  // namespace shardlm
