// How Attention is cut into tasks: by blocks of queries, and for a few tokens also by segments of
// keys, as in flash decoding.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "device/ops/attention.h"

namespace shardlm {

constexpr int64_t max_block_queries = 48;

// Queries of one run that share a KV head, numbered token by token and then head by head.
struct QueryBlock {
  Run run;
  int64_t kv_head = 0;
  Range query_heads;
  Range queries;
};

// A query meets the keys in segments of this many positions, which threads can share.
constexpr int64_t segment_tokens = 4 * page_tokens;

// The segments that a block's queries can see.
constexpr Range visible_segments(const Attention& kernel, const QueryBlock& block) {
  const int64_t heads = block.query_heads.size();
  const int64_t first_end = block.run.position + (block.queries.begin / heads) + 1;
  const int64_t begin = kernel.window > 0 ? std::max<int64_t>(0, first_end - kernel.window) : 0;
  const int64_t end = block.run.position + divide_up(block.queries.end, heads);
  return {begin / segment_tokens, divide_up(end, segment_tokens)};
}

// Up to here, masking what a token has not chosen was measured to cost less than copying the rest
// together. The two round differently, so only the position may decide between them.
inline int64_t first_copying_position(const Sparsity& sparsity) {
  return 3 * sparsity.first_sparse();
}

// The floats of one query's partial result for a segment.
constexpr int64_t partial_floats(const KvShape& shape) {
  return shape.padded_head_dim() + strip_rows;
}

// A queue keeps these lists, so that a loop of like steps allocates nothing.
struct AttentionTasks {
  struct Segment {
    const QueryBlock* block;
    int64_t segment;
    // In floats, from the start of all partial results.
    int64_t offset;
  };

  std::vector<QueryBlock> blocks;
  std::vector<Segment> segments;
  // Of each block's first segment.
  std::vector<int64_t> block_offsets;

  // Of the tokens before first_copying_position.
  void list_blocks(const Attention& kernel, int64_t block_size) {
    blocks.clear();
    for (int64_t index = 0; index < kernel.batch.runs.rows; ++index) {
      const Run& run = *kernel.batch.runs.row<Run>(index);
      const int64_t tokens = std::clamp<int64_t>(
          first_copying_position(kernel.sparsity) - run.position, 0, run.tokens);
      for (int64_t kv_head = 0; kv_head < kernel.cache.shape.heads; ++kv_head) {
        const int64_t group_start = (kv_head * kernel.group_size) - kernel.group_offset;
        const Range heads{std::max<int64_t>(0, group_start),
                          std::min(kernel.query_heads, group_start + kernel.group_size)};
        const int64_t queries = tokens * heads.size();
        for (int64_t first = 0; first < queries; first += block_size) {
          blocks.push_back({run, kv_head, heads, {first, std::min(queries, first + block_size)}});
        }
      }
    }
  }

  // Of those blocks. Returns the floats of all their partial results.
  int64_t list_segments(const Attention& kernel) {
    segments.clear();
    block_offsets.clear();
    int64_t floats = 0;
    for (const QueryBlock& block : blocks) {
      block_offsets.push_back(floats);
      const Range visible = visible_segments(kernel, block);
      for (int64_t segment = visible.begin; segment < visible.end; ++segment) {
        segments.push_back({&block, segment, floats});
        floats += block.queries.size() * partial_floats(kernel.cache.shape);
      }
    }
    return floats;
  }
};

}  // namespace shardlm
