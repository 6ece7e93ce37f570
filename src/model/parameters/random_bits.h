// Random bits by position, so that any rank can make any part of a random parameter.
#pragma once

#include <cstdint>
#include <string_view>

namespace shardlm {

// SplitMix64's output for the state `seed + index` steps on.
constexpr uint64_t random_bits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + ((index + 1) * 0x9E3779B97F4A7C15U);
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

// std::hash may differ between the ranks' hosts.
constexpr uint64_t hash_name(std::string_view name) {
  uint64_t hash = 0;
  for (const char character : name) {
    hash = random_bits(hash, static_cast<unsigned char>(character));
  }
  return hash;
}

}  // namespace shardlm
