// What weights and inputs both do to a block, and vectors of integers as wide as those of f32.
#if defined(SHARDLM_CPU_QUANTIZED_MIXING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_QUANTIZED_MIXING_INL_H
#undef SHARDLM_CPU_QUANTIZED_MIXING_INL_H
#else
#define SHARDLM_CPU_QUANTIZED_MIXING_INL_H
#endif

#include <array>
#include <bit>

#include "device/cpu/dispatch.h"
#include "device/cpu/vectors-inl.h"
#include "device/quantization.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr hn::Repartition<int32_t, Floats> integers;
constexpr hn::Repartition<int16_t, Floats> shorts;
constexpr hn::Repartition<int8_t, Floats> signed_bytes;
constexpr hn::Repartition<uint8_t, Floats> bytes;
using Integers = hn::Vec<decltype(integers)>;

// Without it, byte products are added in pairs that saturate at 16 bits.
constexpr bool has_quad_sums = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

// For many tokens it pays to turn each block of q4 into q8 once.
constexpr bool widens_q4(int64_t tokens) {
  return has_quad_sums && tokens > 6;
}

HWY_ALIGN constexpr auto column_signs = [] {
  std::array<float, block_columns> signs{};
  for (uint32_t column = 0; column < signs.size(); ++column) {
    signs[column] = flips_sign(column) ? -1 : 1;
  }
  return signs;
}();

// A stage at a time for all the vectors, as each stage waits for the one before.
template <int Distance = 1, int Count>
HWY_INLINE void mix_lanes(Vector (&vectors)[Count]) {
  if constexpr (Distance < lanes) {
    const Integers places = hn::Iota(integers, 0);
    const Integers bit = hn::Set(integers, Distance);
    const Vector sign =
        hn::IfThenElse(hn::RebindMask(floats, hn::TestBit(places, bit)), splat(-1), splat(1));
#pragma GCC unroll 16
    for (Vector& values : vectors) {
      if constexpr (Distance == 1) {
        values = hn::MulAdd(values, sign, hn::Reverse2(floats, values));
      } else if constexpr (Distance == 2) {
        values = hn::MulAdd(values, sign, hn::Shuffle1032(values));
      } else {
        const auto partners = hn::IndicesFromVec(floats, hn::Xor(places, bit));
        values = hn::MulAdd(values, sign, hn::TableLookupLanes(values, partners));
      }
    }
    mix_lanes<2 * Distance>(vectors);
  }
}

template <int Count>
HWY_INLINE void mix_vectors(Vector (&vectors)[Count]) {
#pragma GCC unroll 4
  for (int distance = 1; distance < Count; distance *= 2) {
#pragma GCC unroll 16
    for (int index = 0; index < Count; ++index) {
      if ((index & distance) != 0) continue;
      const Vector difference = hn::Sub(vectors[index], vectors[index | distance]);
      vectors[index] = hn::Add(vectors[index], vectors[index | distance]);
      vectors[index | distance] = difference;
    }
  }
}

template <int Groups>
HWY_INLINE void mix_groups(float* block) {
  for (int64_t column = 0; column < group_columns; column += lanes) {
    Vector vectors[Groups];
#pragma GCC unroll 4
    for (int group = 0; group < Groups; ++group) {
      vectors[group] = load(block + (group * group_columns) + column);
    }
    mix_vectors(vectors);
#pragma GCC unroll 4
    for (int group = 0; group < Groups; ++group) {
      store(vectors[group], block + (group * group_columns) + column);
    }
  }
}

// Multiplies a block by its Hadamard matrix.
HWY_INLINE void transform(int64_t columns, float* block) {
  constexpr int count = group_columns / lanes;
  for (int64_t first = 0; first < columns; first += group_columns) {
    Vector vectors[count];
#pragma GCC unroll 16
    for (int index = 0; index < count; ++index) {
      vectors[index] = load(block + first + (index * lanes));
    }
    mix_lanes(vectors);
    mix_vectors(vectors);
#pragma GCC unroll 16
    for (int index = 0; index < count; ++index) {
      store(vectors[index], block + first + (index * lanes));
    }
  }
  if (mixing_order(columns) == 2 * group_columns) mix_groups<2>(block);
  if (mixing_order(columns) == 4 * group_columns) mix_groups<4>(block);
}

// Fills a block of `columns` with the `count` values that `read(column, left)` gives, and mixes it.
// Returns the largest magnitude. They are compared as bits, so that NaN wins.
template <class Read>
HWY_INLINE float mix_block(int64_t count, int64_t columns, float* block, const Read& read) {
  const auto fill = [&](int64_t column, int64_t left) HWY_ATTR {
    store(hn::Mul(read(column, left), load(&column_signs[column])), block + column);
  };
  int64_t column = 0;
  for (; column + lanes <= count; column += lanes) {
    fill(column, lanes);
  }
  for (; column < columns; column += lanes) {
    column < count ? fill(column, count - column) : store(splat(0), block + column);
  }
  transform(columns, block);
  Integers largest = hn::Zero(integers);
  for (const float* next = block; next < block + columns; next += 4 * lanes) {
    const auto size = [&](int64_t index) HWY_ATTR {
      return hn::BitCast(integers, hn::Abs(load(next + (index * lanes))));
    };
    largest = hn::Max(largest, hn::Max(hn::Max(size(0), size(1)), hn::Max(size(2), size(3))));
  }
  return std::bit_cast<float>(hn::ReduceMax(integers, largest));
}

// Adding this rounds a number to a whole one, and leaves that in the low bits.
constexpr float rounder = 0x1.8p23F;

HWY_INLINE void store_low_bytes(Vector values, void* target) {
  const hn::Rebind<uint8_t, Floats> narrow;
  hn::StoreU(hn::TruncateTo(narrow, hn::BitCast(hn::RebindToUnsigned<Floats>(), values)), narrow,
             static_cast<uint8_t*>(target));
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
