// Cuts the attention kernels into tasks: Attention, over the paged KV cache, SelfAttention with
// its gradient, and the ChooseGroups that makes either sparse.
#include <algorithm>

#include "base/error.h"
#include "device/cpu/kernel_context.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/attention/attention.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/attention/cache_write-inl.h"
#include "device/cpu/attention/indexer-inl.h"
#include "device/cpu/attention/paged-inl.h"
#include "device/cpu/attention/self_attention-inl.h"
#include "device/cpu/attention/self_attention_gradient-inl.h"
#include "device/cpu/attention/sparse-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

void share_segments(const Attention& kernel, KernelContext& context) {
  AttentionTasks& tasks = context.attention_tasks();
  tasks.list_blocks(kernel, max_block_queries);
  if (tasks.blocks.empty()) return;
  const int64_t partials_bytes = tasks.list_segments(kernel) * size_of(DType::f32);
  auto* partials = reinterpret_cast<float*>(context.shared_scratch(partials_bytes));
  context.team().for_each(std::ssize(tasks.segments), [&](int64_t index) {
    const auto& [block, segment, offset] = tasks.segments[index];
    attend_to_segment(kernel, *block, segment, partials + offset);
  });
  // Folding this many segments is about worth waking a thread for.
  constexpr int64_t segments_per_task = 32;
  const int64_t blocks = std::ssize(tasks.blocks);
  const int64_t step = divide_up(segments_per_task * blocks, std::ssize(tasks.segments));
  context.team().for_ranges(blocks, step, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      combine_partials(kernel, tasks.blocks[index], partials + tasks.block_offsets[index]);
    }
  });
}

}  // namespace

void run_on_cpu(const Attention& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  invariant(kernel.cache.shape.head_dim <= max_head_dim, "a head is within the kernels' limit");
  ThreadTeam& team = context.team();
  const int64_t tokens = kernel.qkv.rows;
  // A few tokens are one task, so threads share their heads instead.
  const int64_t token_parts = divide_up(tokens, tokens_per_task);
  const int64_t head_parts =
      std::min(divide_up(team.size(), token_parts), kernel.cache.shape.heads);
  team.for_each(token_parts * head_parts, [&](int64_t index) {
    store_keys_and_values(kernel, block_of({0, tokens}, tokens_per_task, index / head_parts),
                          head_parts, index % head_parts);
  });

  if (!kernel.sparsity.groups.empty()) attend_to_chosen_groups(kernel, context);

  // A few sequences' next tokens, with their drafts, have too few KV heads to go round evenly.
  const bool is_one_block = kernel.batch.longest_run * kernel.group_size <= max_block_queries;
  if (is_one_block && team.size() > 1 &&
      kernel.batch.runs.rows * kernel.cache.shape.heads < 4 * team.size()) {
    share_segments(kernel, context);
    return;
  }
  AttentionTasks& tasks = context.attention_tasks();
  // Large blocks read the cache least often, but every thread should get one.
  tasks.list_blocks(
      kernel, std::min(max_block_queries, divide_up(tokens * kernel.query_heads, team.size())));
  // Later queries see more keys, so starting with them leaves the short tasks for the end.
  team.for_each(std::ssize(tasks.blocks),
                [&](int64_t task) { attend(kernel, tasks.blocks.rbegin()[task]); });
}

void run_on_cpu(const ChooseGroups& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  invariant(kernel.cache.shape.head_dim <= max_head_dim, "a head is within the kernels' limit");
  if (kernel.cache.shape.dtype == DType::f32) {
    GroupChooser<float>(kernel, context).run();
  } else {
    GroupChooser<Bf16>(kernel, context).run();
  }
}

void run_on_cpu(const SelfAttention& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  invariant(kernel.head_dim <= max_head_dim, "a head is within the kernels' limit");
  if (kernel.queries.dtype == DType::f32) {
    attend_in_blocks<float>(kernel, context);
  } else {
    attend_in_blocks<Operand<Bf16>>(kernel, context);
  }
}

void run_on_cpu(const SelfAttentionGradient& kernel, KernelContext& context) {
  if (kernel.query_gradient.empty()) return;
  const SelfAttention& forward = kernel.forward;
  const int64_t head_dim = forward.head_dim;
  const int64_t tokens = forward.queries.rows;
  const int64_t width = round_up(head_dim, strip_rows);
  const int64_t query_sums = forward.queries.columns / head_dim * tokens * width;
  const int64_t key_sums = forward.keys.columns / head_dim * tokens * width;
  auto* memory = reinterpret_cast<float*>(
      context.shared_scratch((query_sums + (2 * key_sums)) * sizeof(float)));
  const GradientSums sums{.queries = {memory, tokens, width},
                          .keys = {memory + query_sums, tokens, width},
                          .values = {memory + query_sums + key_sums, tokens, width}};
  if (forward.queries.dtype == DType::f32) {
    add_tiles<float>(kernel, sums, context);
  } else {
    add_tiles<Operand<Bf16>>(kernel, sums, context);
  }
  context.for_each_row(kernel.query_gradient, [&](int64_t token) {
    store_gradient(sums.queries, head_dim, token, kernel.query_gradient);
    store_gradient(sums.keys, head_dim, token, kernel.key_gradient);
    store_gradient(sums.values, head_dim, token, kernel.value_gradient);
  });
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
