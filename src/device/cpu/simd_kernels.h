// The pieces of each kernel that one thread runs, built once for each instruction set. How a
// kernel is cut into pieces changes no bit of its result.
#pragma once

#include <algorithm>
#include <cstdint>

#include "device/cpu/cpu_device.h"
#include "device/kernels.h"

namespace shardlm {

// The most tokens in a piece of Linear, and queries in a piece of Attention.
constexpr int64_t max_linear_tokens = 258;
constexpr int64_t max_block_queries = 48;
// Linear is fastest on whole multiples of this many tokens.
constexpr int64_t linear_token_granule = 6;

// Work on this many tokens' rows is about worth waking a thread for.
constexpr int64_t tokens_per_task = 16;

// A thread's task within Linear.
struct LinearPiece {
  Range tokens;
  // They start on a strip.
  Range outputs;
  // How far the thread will likely go on, and so may fetch ahead.
  int64_t horizon = 0;
  // If set, token t's outputs are multiplied by `weights[t]`, and go to row `rows[t]`.
  const int32_t* rows = nullptr;
  const float* weights = nullptr;
};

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

// The floats of what a segment amounts to for one query.
constexpr int64_t digest_floats(const KvShape& shape) {
  return shape.padded_head_dim() + strip_rows;
}

struct SimdKernels {
  // The type in which these kernels multiply activations by bf16 weights.
  DType bf16_operand;

  // Linear, first pass: normalizes the input, and converts it to operands padded with zeros.
  void (*make_operands)(const Linear& kernel, Range tokens, const Tensor& operands);
  // Second pass.
  void (*project)(const Linear& kernel, const Tensor& operands, const LinearPiece& piece);

  // Attention, first pass: normalizes and rotates the heads in place, and fills the cache.
  void (*store_keys_and_values)(const Attention& kernel, Range tokens);
  // Second pass.
  void (*attend)(const Attention& kernel, const QueryBlock& block);
  // The same in two steps: the queries' digests of each visible segment, and then their outputs
  // from all those, which lie one after another.
  void (*digest_segment)(const Attention& kernel, const QueryBlock& block, int64_t segment,
                         float* digests);
  void (*combine_digests)(const Attention& kernel, const QueryBlock& block, float* digests);

  void (*top_candidates)(const TopCandidates& kernel, int64_t row);
};

// Null if this build or processor cannot run `isa`.
const SimdKernels* find_simd_kernels(Isa isa);
// Without that check.
const SimdKernels& simd_kernels(Isa isa);

}  // namespace shardlm
