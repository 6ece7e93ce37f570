#include "infer/sample/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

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

constexpr uint64_t golden_ratio = 0x9E3779B97F4A7C15U;

// From the upper bits. It is never 0.
double exponential(uint64_t bits) {
  return -std::log((static_cast<double>(bits >> 12) + 0.5) * 0x1p-52);
}

}  // namespace

bool has_penalty(const Sampling& sampling) {
  return sampling.repetition_penalty != 1 || sampling.presence_penalty != 0 ||
         sampling.frequency_penalty != 0;
}

float penalized(const Sampling& sampling, float logit, int32_t in_reply) {
  constexpr float largest = std::numeric_limits<float>::max();
  const float penalty = sampling.repetition_penalty;
  const float repeated = logit < 0 ? logit * penalty : logit / penalty;
  const float presence = in_reply > 0 ? sampling.presence_penalty : 0;
  // An extreme penalty must not overflow: infinity less infinity has no weight.
  return std::clamp(repeated, -largest, largest) - presence -
         (static_cast<float>(in_reply) * sampling.frequency_penalty);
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

Noise::Noise(const Sampling& sampling, int64_t position)
    : stream_(mix(mix(sampling.seed + golden_ratio) + mix(sampling.choice) +
                  (golden_ratio * static_cast<uint64_t>(position)))) {}

// The distribution has no memory, so the others exceed the least by a fresh number each.
double Noise::of(int32_t id) const {
  const int64_t block = id / block_size;
  const bool is_least = std::cmp_equal(bits_for(-1 - block) % block_size, id % block_size);
  return least_in(block) + (is_least ? 0 : exponential(bits_for(id)));
}

double Noise::least_in(int64_t block) const {
  return exponential(bits_for(-1 - block)) / block_size;
}

uint64_t Noise::bits_for(int64_t index) const {
  return mix(stream_ + (golden_ratio * static_cast<uint64_t>(index)));
}

int32_t draw(std::span<const Candidate> weighted, const Noise& noise) {
  int32_t winner = weighted.front().id;
  double best = 0;
  for (const auto& [id, weight] : weighted) {
    if (const double odds = weight / noise.of(id); odds > best) {
      best = odds;
      winner = id;
    }
  }
  return winner;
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
