#include "base/checksum.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace shardlm {
namespace {

// Enough independent sums to keep a multiplier busy.
using Lanes = std::array<uint64_t, 8>;

// One to one in each argument, so a change in one word always shows. With a single product, a
// flipped top bit would stay one bit, which a second flip could cancel.
uint64_t mix(uint64_t sum, uint64_t word) {
  return std::rotl(sum ^ (word * 0xBF58476D1CE4E5B9U), 29) * 0x9E3779B97F4A7C15U;
}

void add_words(const std::byte* bytes, Lanes& lanes) {
#pragma GCC unroll 8
  for (uint64_t& lane : lanes) {
    uint64_t word = 0;
    std::memcpy(&word, bytes, sizeof(word));
    lane = mix(lane, word);
    bytes += sizeof(word);
  }
}

}  // namespace

uint64_t checksum_of(std::span<const std::byte> bytes, uint64_t seed) {
  uint64_t sum = mix(seed, bytes.size());
  Lanes lanes{};
  for (; bytes.size() >= sizeof(Lanes); bytes = bytes.subspan(sizeof(Lanes))) {
    add_words(bytes.data(), lanes);
  }
  std::array<std::byte, sizeof(Lanes)> rest{};
  std::ranges::copy(bytes, rest.begin());
  add_words(rest.data(), lanes);
  for (const uint64_t lane : lanes) {
    sum = mix(sum, lane);
  }
  return sum;
}

}  // namespace shardlm
