// The TopCandidates kernel. It folds fixed blocks of ids in order.
#include <algorithm>
#include <limits>

#include "device/cpu/kernel_context.h"
#include "device/cpu/vectors-inl.h"
#include "device/logit_blocks.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

BlockSum sum_block(const float* logits, int64_t count) {
  const Vector absent = splat(-std::numeric_limits<float>::infinity());
  const auto logits_at = [&](int64_t index) HWY_ATTR {
    return hn::LoadNOr(absent, floats, logits + index, std::min(lanes, count - index));
  };
  Vector maximum = splat(std::numeric_limits<float>::lowest());
  for (int64_t index = 0; index < count; index += lanes) {
    maximum = hn::Max(maximum, logits_at(index));
  }
  maximum = hn::MaxOfLanes(floats, maximum);
  Vector sum = splat(0);
  for (int64_t index = 0; index < count; index += lanes) {
    sum = hn::Add(sum, fast_exp(hn::Sub(logits_at(index), maximum)));
  }
  return {hn::GetLane(maximum), hn::ReduceSum(floats, sum)};
}

void top_candidates(const TopCandidates& kernel, int64_t row) {
  const float* logits = kernel.logits.row<float>(row);
  Leaders leaders{kernel.ids.row<int32_t>(row), kernel.values.row<float>(row), kernel.ids.columns};
  LogSum log_sum;
  for (int64_t first = 0; first < kernel.logits.columns; first += logit_block) {
    const int64_t count = std::min(logit_block, kernel.logits.columns - first);
    const BlockSum block = sum_block(logits + first, count);
    log_sum.add(block);
    if (!kernel.block_sums.empty())
      kernel.block_sums.row<BlockSum>(row)[first / logit_block] = block;
    if (!leaders.would_take(block.maximum)) continue;
    for (int64_t id = first; id < first + count; ++id) {
      leaders.offer(id, logits[id]);
    }
  }
  *kernel.log_sums.row<float>(row) = log_sum.value();
}

void run_on_cpu(const TopCandidates& kernel, KernelContext& context) {
  context.team().for_each(kernel.logits.rows, [&](int64_t row) { top_candidates(kernel, row); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
