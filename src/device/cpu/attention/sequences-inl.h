// What SelfAttention and its gradient share: heads, blocks of tokens, and who sees whom.
#if defined(SHARDLM_CPU_ATTENTION_SEQUENCES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_ATTENTION_SEQUENCES_INL_H
#undef SHARDLM_CPU_ATTENTION_SEQUENCES_INL_H
#else
#define SHARDLM_CPU_ATTENTION_SEQUENCES_INL_H
#endif

#include <algorithm>

#include "device/cpu/kernel_context.h"
#include "device/cpu/matmul/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Rows of scores are made and used this many at a time, so that they stay in the first cache.
constexpr int64_t score_rows = 24;

inline Tensor head_of(const Tensor& tensor, int64_t head_dim, int64_t head, Range tokens) {
  return tensor.slice_rows(tokens).slice_columns(Range{head, head + 1}.scaled(head_dim));
}

inline float sink_of(const SelfAttention& kernel, int64_t head) {
  return hn::GetLane(Row(kernel.sinks, 0).get(head, 1));
}

inline Range sequence_of(const SelfAttention& kernel, int64_t index) {
  const auto* bounds = kernel.bounds.row<int32_t>(0);
  return {bounds[index], bounds[index + 1]};
}

// The part of `range` inside `block`, counted from the block's start.
inline Range within(Range block, Range range) {
  return {std::clamp(range.begin, block.begin, block.end) - block.begin,
          std::clamp(range.end, block.begin, block.end) - block.begin};
}

inline Range whole_strips(Range range) {
  return {range.begin / strip_rows * strip_rows, round_up(range.end, strip_rows)};
}

inline int64_t reach_of(const SelfAttention& kernel) {
  return kernel.window > 0 ? std::min(kernel.window, kernel.queries.rows) : kernel.queries.rows;
}

// These two leave it to the caller to stay inside the sequence.
inline Range keys_seen_by(const SelfAttention& kernel, Range queries) {
  return {queries.begin + 1 - reach_of(kernel), queries.end};
}

inline Range queries_that_see(const SelfAttention& kernel, Range keys) {
  return {keys.begin, keys.end - 1 + reach_of(kernel)};
}

// Which lanes of the vector that starts at `first` lie in the range.
HWY_INLINE auto lanes_in(Range range, int64_t first) {
  return hn::AndNot(first_lanes(std::max<int64_t>(0, range.begin - first)),
                    first_lanes(std::max<int64_t>(0, range.end - first)));
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
