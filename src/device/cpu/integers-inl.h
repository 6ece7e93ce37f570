// Vectors of integers, and the instructions that sum four products of bytes at once.
#if defined(SHARDLM_CPU_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_INTEGERS_INL_H
#undef SHARDLM_CPU_INTEGERS_INL_H
#else
#define SHARDLM_CPU_INTEGERS_INL_H
#endif

#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr hn::Repartition<int32_t, Floats> integers;
constexpr hn::Repartition<int16_t, Floats> shorts;
constexpr hn::Repartition<int8_t, Floats> signed_bytes;
constexpr hn::Repartition<uint8_t, Floats> unsigned_bytes;
using Integers = hn::Vec<decltype(integers)>;

using Shorts = hn::Vec<decltype(shorts)>;
using SignedBytes = hn::Vec<decltype(signed_bytes)>;

// The f16 in the low half of each lane.
HWY_INLINE Vector low_f16(Integers words) {
  const auto halves = hn::TruncateTo(hn::Rebind<uint16_t, Floats>(),
                                     hn::BitCast(hn::RebindToUnsigned<Floats>(), words));
  return hn::PromoteTo(floats, hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), halves));
}

HWY_INLINE Vector high_f16(Integers words) {
  return low_f16(hn::ShiftRight<16>(words));
}

// Keeps GCC from reordering integer sums, for which it would run out of registers.
template <class Sums>
HWY_INLINE void settle([[maybe_unused]] Sums& sums) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(sums.raw));
#endif
}

// Four bytes in every lane. Left alone, GCC may take them through a general register.
HWY_INLINE Integers splat_lane(const void* source) {
#if HWY_TARGET == HWY_AVX2
  Integers lanes_alike;
  asm("vpbroadcastd %1, %0" : "=x"(lanes_alike.raw) : "m"(*static_cast<const char (*)[4]>(source)));
  return lanes_alike;
#else
  int32_t word = 0;
  hwy::CopyBytes<sizeof(word)>(static_cast<const char*>(source), &word);
  return hn::Set(integers, word);
#endif
}

// Left alone, GCC puts a sum where its term was, and has to move it back.
HWY_INLINE void add_in_place(Integers& sum, Integers term) {
#if HWY_TARGET == HWY_AVX2
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum.raw) : "x"(term.raw));
#else
  sum = hn::Add(sum, term);
  settle(sum);
#endif
}

// x86 calls them VNNI. Highway has no target for them beside plain AVX2, AVX-512 or NEON, so the
// kernels that use them take a flag `Dots`, and are built both ways where a processor may have
// them.
constexpr bool always_has_dots = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;
constexpr bool may_have_dots = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2);
// On x86 the codes count as unsigned.
constexpr bool dots_are_signed = HWY_ARCH_ARM_A64;

HWY_INLINE Integers add_dots(Integers sums, Integers codes, SignedBytes levels) {
#if HWY_ARCH_ARM_A64
  asm(".arch_extension dotprod\n sdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums.raw)
      : "w"(codes.raw), "w"(levels.raw));
#elif HWY_TARGET == HWY_AVX2
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums.raw) : "x"(codes.raw), "x"(levels.raw));
#elif HWY_TARGET == HWY_AVX3
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(codes.raw), "v"(levels.raw));
#else
  sums = hn::SumOfMulQuadAccumulate(integers, hn::BitCast(unsigned_bytes, codes), levels, sums);
#endif
  return sums;
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
