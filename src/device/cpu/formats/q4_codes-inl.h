// Reads q4's codes and factors, for each way of multiplying them.
#if defined(SHARDLM_CPU_FORMATS_Q4_CODES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_FORMATS_Q4_CODES_INL_H
#undef SHARDLM_CPU_FORMATS_Q4_CODES_INL_H
#else
#define SHARDLM_CPU_FORMATS_Q4_CODES_INL_H
#endif

#include "device/cpu/formats/block_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

HWY_INLINE Integers load_nibbles(const std::byte* part, int quad) {
  const Integers line = load_line(part, quad % 2);
  return hn::And(quad < 2 ? line : hn::ShiftRight<4>(line), each_byte(0x0F));
}

// The four bits of a part's factor, at the top of each lane.
HWY_INLINE Integers load_factor_bits(const std::byte* block, uint64_t part) {
  const auto place = static_cast<int>(part % parts_per_factor_line);
  const Integers line = load_line(block, static_cast<int64_t>(1 + (part / parts_per_factor_line)));
  return hn::ShiftLeftSame(line, 28 - (4 * place));
}

// factor_of() in both halves of each lane.
HWY_INLINE auto factor_pairs(Integers bits) {
  return hn::Xor(hn::ShiftRight<12>(hn::DupOdd(hn::BitCast(shorts, bits))), hn::Set(shorts, 8));
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
