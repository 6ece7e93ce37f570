// Vectors of integers as wide as those of f32, and what weights and activations both do to a block.
#if defined(SHARDLM_CPU_QUANTIZED_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_QUANTIZED_INTEGERS_INL_H
#undef SHARDLM_CPU_QUANTIZED_INTEGERS_INL_H
#else
#define SHARDLM_CPU_QUANTIZED_INTEGERS_INL_H
#endif

#include <bit>

#include "device/cpu/dispatch.h"
#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr hn::Repartition<int32_t, Floats> integers;
constexpr hn::Repartition<int16_t, Floats> shorts;
constexpr hn::Repartition<int8_t, Floats> signed_bytes;
constexpr hn::Repartition<uint8_t, Floats> bytes;
using Integers = hn::Vec<decltype(integers)>;
using Bytes = hn::Vec<decltype(bytes)>;

// Of a block's magnitudes. They are compared as bits, so that NaN wins.
HWY_INLINE float largest_size(const float* block) {
  Integers largest = hn::Zero(integers);
  for (int64_t index = 0; index < block_columns; index += lanes) {
    largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(load(block + index))));
  }
  return std::bit_cast<float>(hn::ReduceMax(integers, largest));
}

// Multiplies by `factor` times the Hadamard matrix. Doing that twice gives block_columns * factor^2
// times the block.
HWY_INLINE void mix_block(float* block, float factor) {
  constexpr int64_t count = block_columns / lanes;
  const Integers places = hn::Iota(integers, 0);
  Vector parts[count];
#pragma GCC unroll 8
  for (int64_t part = 0; part < count; ++part) {
    parts[part] = hn::Mul(load(block + (part * lanes)), splat(factor));
#pragma GCC unroll 4
    for (int distance = 1; distance < lanes; distance *= 2) {
      const Integers bit = hn::Set(integers, distance);
      const Vector partner =
          hn::TableLookupLanes(parts[part], hn::IndicesFromVec(floats, hn::Xor(places, bit)));
      const Vector sign =
          hn::IfThenElse(hn::RebindMask(floats, hn::TestBit(places, bit)), splat(-1), splat(1));
      parts[part] = hn::MulAdd(parts[part], sign, partner);
    }
  }
  for (int64_t distance = 1; distance < count; distance *= 2) {
#pragma GCC unroll 8
    for (int64_t part = 0; part < count; ++part) {
      if ((part & distance) != 0) continue;
      const Vector difference = hn::Sub(parts[part], parts[part | distance]);
      parts[part] = hn::Add(parts[part], parts[part | distance]);
      parts[part | distance] = difference;
    }
  }
#pragma GCC unroll 8
  for (int64_t part = 0; part < count; ++part) {
    store(parts[part], block + (part * lanes));
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
