// The TopCandidates kernel. It folds fixed blocks of ids in order.
#include <algorithm>
#include <limits>
#include <span>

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

// So many blocks are about worth waking a thread for.
constexpr int64_t blocks_per_task = 32;

void fold_blocks(const TopCandidates& kernel, int64_t row, std::span<const BlockSum> blocks) {
  const float* logits = kernel.logits.row<float>(row);
  Leaders leaders{kernel.ids.row<int32_t>(row), kernel.values.row<float>(row), kernel.ids.columns};
  LogSum log_sum;
  for (int64_t block = 0; block < std::ssize(blocks); ++block) {
    log_sum.add(blocks[block]);
    if (!leaders.would_take(blocks[block].maximum)) continue;
    const Range ids = block_of({0, kernel.logits.columns}, logit_block, block);
    for (int64_t id = ids.begin; id < ids.end; ++id) {
      leaders.offer(id, logits[id]);
    }
  }
  *kernel.log_sums.row<float>(row) = log_sum.value();
}

void run_on_cpu(const TopCandidates& kernel, KernelContext& context) {
  const Tensor& logits = kernel.logits;
  const int64_t blocks = divide_up(logits.columns, logit_block);
  const Tensor sums =
      kernel.block_sums.empty()
          ? Tensor::dense(context.shared_scratch(logits.rows * blocks * sizeof(BlockSum)),
                          DType::f32, logits.rows, 2 * blocks)
          : kernel.block_sums;
  context.team().for_ranges(logits.rows * blocks, blocks_per_task, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      const Range ids = block_of({0, logits.columns}, logit_block, index % blocks);
      sums.row<BlockSum>(index / blocks)[index % blocks] =
          sum_block(logits.row<float>(index / blocks) + ids.begin, ids.size());
    }
  });
  context.team().for_each(logits.rows, [&](int64_t row) {
    fold_blocks(kernel, row, {sums.row<BlockSum>(row), static_cast<size_t>(blocks)});
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
