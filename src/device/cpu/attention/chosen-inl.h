// Sparsity as a mask on scores, 64 positions at a time.
#if defined(SHARDLM_CPU_ATTENTION_CHOSEN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_CHOSEN_INL_H
#undef SHARDLM_CPU_ATTENTION_CHOSEN_INL_H
#else
#define SHARDLM_CPU_ATTENTION_CHOSEN_INL_H
#endif

#include <algorithm>
#include <limits>
#include <span>

#include "device/cpu/integers-inl.h"
#include "device/ops/attention.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// A bit for each position of a page, which is set if a token has chosen it. That token has this row
// and this position. Positions after its own are left to the causal mask.
inline uint64_t chosen_in_page(const Sparsity& sparsity, int64_t row, int64_t position,
                               int64_t page) {
  constexpr uint64_t all = ~uint64_t{0};
  if (sparsity.is_dense_at(position)) return all;
  const int64_t size = sparsity.group_tokens;
  const int64_t first = page * page_tokens;
  const std::span groups(sparsity.groups.row<int32_t>(row), sparsity.groups.columns);
  uint64_t bits = 0;
  for (auto group = std::ranges::lower_bound(groups, first / size);
       group != groups.end() && *group * size < first + page_tokens; ++group) {
    bits |= (all >> (page_tokens - size)) << ((*group * size) - first);
  }
  return bits;
}

HWY_INLINE void hide_unchosen(uint64_t chosen, float* scores) {
  const Integers own_bits = hn::Shl(hn::Set(integers, 1), hn::Iota(integers, 0));
  for (int64_t key = 0; key < page_tokens; key += lanes) {
    const auto is_chosen =
        hn::TestBit(hn::Set(integers, static_cast<int32_t>(chosen >> key)), own_bits);
    store(hn::IfThenElse(hn::RebindMask(floats, is_chosen), load(scores + key),
                         splat(-std::numeric_limits<float>::infinity())),
          scores + key);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
