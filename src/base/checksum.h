// A checksum at the speed of memory. It finds accidents, and is no defence against a forger.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace shardlm {

// A change within any one aligned 8 bytes, or of the seed, always changes it. Checkpoints store
// these sums, so the function is part of their format.
uint64_t checksum_of(std::span<const std::byte> bytes, uint64_t seed = 0);

}  // namespace shardlm
