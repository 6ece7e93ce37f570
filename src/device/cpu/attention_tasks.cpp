#include "device/cpu/attention_tasks.h"

#include <algorithm>

#include "base/error.h"

namespace shardlm {

void AttentionTasks::run(const Attention& kernel) {
  if (kernel.output.empty()) return;
  invariant(kernel.cache.shape.head_dim <= max_head_dim, "a head is within the kernels' limit");
  ThreadTeam& team = context_.team();
  const int64_t tokens = kernel.qkv.rows;
  team.for_ranges(tokens, tokens_per_task,
                  [&](Range range) { simd_.store_keys_and_values(kernel, range); });

  // A few sequences' next tokens have too few KV heads to go round evenly.
  const bool generates = tokens == kernel.batch.runs.rows;
  if (generates && team.size() > 1 && tokens * kernel.cache.shape.heads < 4 * team.size()) {
    share_segments(kernel);
    return;
  }
  // Large blocks read the cache least often, but every thread should get one.
  list_blocks(kernel,
              std::min(max_block_queries, divide_up(tokens * kernel.query_heads, team.size())));
  // Later queries see more keys, so starting with them leaves the short tasks for the end.
  team.for_each(std::ssize(blocks_),
                [&](int64_t task) { simd_.attend(kernel, blocks_.rbegin()[task]); });
}

void AttentionTasks::list_blocks(const Attention& kernel, int64_t block_size) {
  blocks_.clear();
  for (int64_t index = 0; index < kernel.batch.runs.rows; ++index) {
    const Run& run = *kernel.batch.runs.row<Run>(index);
    for (int64_t kv_head = 0; kv_head < kernel.cache.shape.heads; ++kv_head) {
      const int64_t group_start = (kv_head * kernel.group_size) - kernel.group_offset;
      const Range heads{std::max<int64_t>(0, group_start),
                        std::min(kernel.query_heads, group_start + kernel.group_size)};
      const int64_t queries = run.tokens * heads.size();
      for (int64_t first = 0; first < queries; first += block_size) {
        blocks_.push_back({run, kv_head, heads, {first, std::min(queries, first + block_size)}});
      }
    }
  }
}

void AttentionTasks::share_segments(const Attention& kernel) {
  list_blocks(kernel, max_block_queries);
  segment_tasks_.clear();
  block_offsets_.clear();
  int64_t floats = 0;
  for (const QueryBlock& block : blocks_) {
    block_offsets_.push_back(floats);
    const Range segments = visible_segments(kernel, block);
    for (int64_t segment = segments.begin; segment < segments.end; ++segment) {
      segment_tasks_.push_back({&block, segment, floats});
      floats += block.queries.size() * digest_floats(kernel.cache.shape);
    }
  }
  auto* digests = reinterpret_cast<float*>(context_.shared_scratch(floats * size_of(DType::f32)));
  context_.team().for_each(std::ssize(segment_tasks_), [&](int64_t index) {
    const auto& [block, segment, offset] = segment_tasks_[index];
    simd_.digest_segment(kernel, *block, segment, digests + offset);
  });
  // Folding this many segments is about worth waking a thread for.
  constexpr int64_t segments_per_task = 32;
  const int64_t blocks = std::ssize(blocks_);
  const int64_t step = divide_up(segments_per_task * blocks, std::ssize(segment_tasks_));
  context_.team().for_ranges(blocks, step, [&](Range range) {
    for (int64_t index = range.begin; index < range.end; ++index) {
      simd_.combine_digests(kernel, blocks_[index], digests + block_offsets_[index]);
    }
  });
}

}  // namespace shardlm
