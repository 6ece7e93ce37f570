#include "infer/sample/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace shardlm {
namespace {

constexpr auto ranks_before = [](const Candidate& left, const Candidate& right) {
  return left.score != right.score ? left.score > right.score : left.id < right.id;
};

// The fewest candidates that together have `share` of the weight.
std::span<Candidate> nucleus(std::span<Candidate> candidates, double share) {
  const double total = total_weight(candidates);
  // All those below this weight fit in the excluded share together, so they need no sorting.
  const double negligible = (1 - share) * total / static_cast<double>(candidates.size());
  return heaviest(drop_below(candidates, negligible), share * total);
}

// The finalizer of SplitMix64.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

}  // namespace

bool has_penalty(const Sampling& sampling) {
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

int64_t deciding_candidates(const Sampling& sampling) {
  if (has_penalty(sampling) || !sampling.logit_bias.empty()) return 0;
  return sampling.temperature == 0 ? 1 : sampling.top_k;
}

std::span<Candidate> keep_likely(const Sampling& sampling, std::span<Candidate> candidates) {
  const int64_t top_k = sampling.temperature == 0 ? 1 : sampling.top_k;
  if (top_k > 0) {
    const auto kept = candidates.first(std::min(top_k, std::ssize(candidates)));
    std::ranges::partial_sort(candidates, candidates.begin() + std::ssize(kept), ranks_before);
    candidates = kept;
  }

  weigh(candidates, std::ranges::min(candidates, ranks_before).score, sampling.temperature);
  if (sampling.top_p < 1) candidates = nucleus(candidates, sampling.top_p);
  return drop_below(candidates, std::max(sampling.min_p, std::numeric_limits<float>::min()));
}

double uniform(const Sampling& sampling, int64_t position) {
  constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
  const uint64_t stream = mix(sampling.seed + golden_ratio) + mix(sampling.choice);
  const uint64_t bits = mix(stream + (golden_ratio * static_cast<uint64_t>(position)));
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

int32_t draw(std::span<const Candidate> weighted, double fraction) {
  double remaining = fraction * total_weight(weighted);
  for (const Candidate& candidate : weighted) {
    remaining -= candidate.score;
    if (remaining < 0) return candidate.id;
  }
  return weighted.back().id;
}

void weigh(std::span<Candidate> candidates, float best, float temperature) {
  for (Candidate& candidate : candidates) {
    candidate.score =
        candidate.score == best ? 1 : std::exp((candidate.score - best) / temperature);
  }
}

double total_weight(std::span<const Candidate> weighted) {
  double total = 0;
  for (const Candidate& candidate : weighted) {
    total += candidate.score;
  }
  return total;
}

std::span<Candidate> drop_below(std::span<Candidate> weighted, double weight) {
  const auto dropped = std::ranges::remove_if(
      weighted, [&](const Candidate& candidate) { return candidate.score < weight; });
  return weighted.first(weighted.size() - dropped.size());
}

std::span<Candidate> heaviest(std::span<Candidate> weighted, double weight) {
  std::ranges::sort(weighted, ranks_before);
  size_t count = 1;
  for (double kept = weighted[0].score; count < weighted.size() && kept < weight;) {
    kept += weighted[count++].score;
  }
  return weighted.first(count);
}

}  // namespace shardlm
