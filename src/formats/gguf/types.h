// The types that a GGUF file's tensors can have. A row is whole blocks of its type.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/dtype.h"

namespace shardlm::gguf {

// By their numbers in a file. These are the ones that we read.
enum class Type : uint8_t {
  f32 = 0,
  f16 = 1,
  q4_0 = 2,
  q4_1 = 3,
  q5_0 = 6,
  q5_1 = 7,
  q8_0 = 8,
  q2_k = 10,
  q3_k = 11,
  q4_k = 12,
  q5_k = 13,
  q6_k = 14,
  iq2_xxs = 16,
  iq2_xs = 17,
  iq3_xxs = 18,
  iq4_nl = 20,
  iq3_s = 21,
  iq2_s = 22,
  iq4_xs = 23,
  bf16 = 30,
  mxfp4 = 39,
};

struct TypeTraits {
  Type type;
  std::string_view name;
  int64_t block_columns;
  int64_t block_bytes;
  // Unless it is quantized.
  std::optional<DType> element{};

  constexpr int64_t row_bytes(int64_t columns) const {
    return columns / block_columns * block_bytes;
  }
};

const TypeTraits& traits_of(Type type);
// Null for one that we do not read.
const TypeTraits* find_type(uint32_t number);
// Of any type, as llama.cpp spells it.
std::string name_of_type(uint32_t number);

// What the 4-bit codes of some types stand for.
using LevelTable = std::array<int8_t, 16>;

inline constexpr LevelTable iq4_levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                       1,    13,   25,  38,  53,  69,  89,  113};
// Twice the values of the 4-bit floats.
inline constexpr LevelTable mxfp4_levels{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
// These three are for a WidenedBlock, in which a code's top bit is its sign.
inline constexpr LevelTable iq2_levels{8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0};
inline constexpr LevelTable iq3_xxs_levels{4,  12,  20,  28,  36,  44,  52,  62,
                                           -4, -12, -20, -28, -36, -44, -52, -62};
inline constexpr LevelTable iq3_s_levels{1,  3,  5,  7,  9,  11,  13,  15,
                                         -1, -3, -5, -7, -9, -11, -13, -15};

// Half of the power of two that an MXFP4 block's first byte stands for.
constexpr float mxfp4_scale(uint8_t exponent) {
  return std::bit_cast<float>(exponent < 2 ? 0x00200000U << exponent : (exponent - 1U) << 23);
}

}  // namespace shardlm::gguf
