#include "infer/sample/logit_row.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "base/integers.h"

namespace shardlm {
namespace {

// All the weights below exp() of this are together far less than the error of an estimate.
constexpr float least_exponent = -40;

// Every processor that we run on has vectors of this size.
using Floats [[gnu::vector_size(16)]] = float;
using Integers [[gnu::vector_size(16)]] = uint32_t;
constexpr size_t lanes = sizeof(Floats) / sizeof(float);

Floats load(std::span<const float> values, size_t vector) {
  Floats loaded;
  std::memcpy(&loaded, &values[vector * lanes], sizeof(loaded));
  return loaded;
}

Floats larger(Floats left, Floats right) {
  return left > right ? left : right;
}

// exp(x) for x <= 0, as a power of two times a Taylor polynomial, to 3 parts in 10 million.
Floats estimate_exp(Floats x) {
  x = larger(x, Floats{} + least_exponent);
  // Adding this rounds to an integer, which then is in the lowest bits.
  constexpr float rounder = 0x1.8p23F;
  const Floats shifted = (x * 1.44269504F) + rounder;
  const Floats twos = shifted - rounder;
  // The logarithm of 2 is in two parts, of which the first multiplies exactly.
  const Floats rest = (x - (twos * 0.693359375F)) + (twos * 2.12194440e-4F);
  Floats tail = (rest * (1.0F / 720)) + (1.0F / 120);
  tail = (tail * rest) + (1.0F / 24);
  tail = (tail * rest) + (1.0F / 6);
  tail = (tail * rest) + 0.5F;
  const Floats near_one = (((tail * rest) + 1.0F) * rest) + 1.0F;
  return std::bit_cast<Floats>(std::bit_cast<Integers>(near_one) +
                               (std::bit_cast<Integers>(shifted) << 23));
}

float maximum_of(std::span<const float> block) {
  Floats maxima = load(block, 0);
  for (size_t vector = 0; vector < LogitRow::block_size / lanes; vector += 4) {
    maxima = larger(maxima, larger(larger(load(block, vector), load(block, vector + 1)),
                                   larger(load(block, vector + 2), load(block, vector + 3))));
  }
  return std::max({maxima[0], maxima[1], maxima[2], maxima[3]});
}

// Only two roundings to f32 come on top of each weight's own error.
double estimate_weight(std::span<const float> block, float best, float temperature) {
  const auto weights = [&](size_t vector) {
    return estimate_exp((load(block, vector) - best) / temperature);
  };
  double sum = 0;
  for (size_t vector = 0; vector < LogitRow::block_size / lanes; vector += 4) {
    const Floats sums =
        (weights(vector) + weights(vector + 1)) + (weights(vector + 2) + weights(vector + 3));
    sum += (double{sums[0]} + sums[1]) + (double{sums[2]} + sums[3]);
  }
  return sum;
}

}  // namespace

void LogitRow::scan(std::span<const float> logits) {
  logits_ = logits;
  maxima_.resize(divide_up(std::ssize(logits), block_size));
  last_block_.assign(logits.begin() + ((std::ssize(maxima_) - 1) * block_size), logits.end());
  last_block_.resize(block_size, ruled_out);
  for (int64_t block = 0; block < std::ssize(maxima_); ++block) {
    maxima_[block] = maximum_of(whole_block(block));
  }
  best_ = std::ranges::max(maxima_);
}

float LogitRow::reached_by(int64_t count) {
  if (count > std::ssize(maxima_)) return ruled_out;
  ranked_maxima_ = maxima_;
  std::ranges::nth_element(ranked_maxima_, ranked_maxima_.begin() + count - 1, std::greater{});
  return ranked_maxima_[count - 1];
}

void LogitRow::collect(float least, std::vector<Candidate>& candidates) const {
  least = std::max(least, std::numeric_limits<float>::lowest());
  candidates.clear();
  for (int64_t block = 0; block < std::ssize(maxima_); ++block) {
    if (maxima_[block] < least) continue;
    auto id = static_cast<int32_t>(block * block_size);
    for (const float logit : whole_block(block)) {
      if (logit >= least) candidates.push_back({id, logit});
      ++id;
    }
  }
}

std::span<const double> LogitRow::estimate_weights(float temperature) {
  weights_.resize(maxima_.size());
  for (int64_t block = 0; block < std::ssize(maxima_); ++block) {
    const bool matters = (maxima_[block] - best_) / temperature > least_exponent;
    weights_[block] = matters ? estimate_weight(whole_block(block), best_, temperature) : 0;
  }
  return weights_;
}

std::span<const float> LogitRow::whole_block(int64_t block) const {
  if (block + 1 == std::ssize(maxima_)) return last_block_;
  return logits_.subspan(block * block_size, block_size);
}

}  // namespace shardlm
