// The values that the blocks of GGUF's types stand for, and the blocks nearest to some values.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/gguf/types.h"

namespace shardlm::gguf {

// `values` is whole blocks.
void dequantize(Type type, const std::byte* blocks, std::span<float> values);

// For the float types, Q8_0, Q5_0, Q6_K and Q4_K. Unless the type is F32 or BF16, no value is
// beyond the range of f16.
//
// `dither` is empty, or has a number from -0.5 to 0.5 for each value, which moves it by that part
// of a step before a quantized type rounds it.
void quantize(Type type, std::span<const float> values, std::span<const float> dither,
              std::byte* blocks);

// A block of one of the IQ2 or IQ3 types, with its codebook looked up. A weight is
// `scale * (2 * factor + 1) * levels[code]`, exactly as in the file.
struct WidenedBlock {
  float scale = 0;
  // A nibble for each 16 weights, the low one first.
  std::array<uint8_t, 8> factors{};
  // Each 16 bytes have 16 weights in their low nibbles, and the next 16 in the high ones.
  std::array<uint8_t, 128> codes{};
};

// Null for a type that has no codebook.
const LevelTable* widened_levels(Type type);
WidenedBlock widen_block(Type type, const std::byte* block);

}  // namespace shardlm::gguf
