// The stages of a Hadamard transform, which spreads outliers before values are rounded.
#if defined(SHARDLM_CPU_FORMATS_HADAMARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_FORMATS_HADAMARD_INL_H
#undef SHARDLM_CPU_FORMATS_HADAMARD_INL_H
#else
#define SHARDLM_CPU_FORMATS_HADAMARD_INL_H
#endif

#include <array>

#include "device/cpu/integers-inl.h"
#include "device/quantization.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

HWY_ALIGN inline constexpr auto column_signs = [] {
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

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
