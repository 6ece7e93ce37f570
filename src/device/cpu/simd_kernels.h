// The pieces of each kernel that one thread runs, built once for each instruction set. How a
// kernel is cut into pieces changes no bit of its result.
#pragma once

#include <cstdint>

#include "device/cpu/cpu_device.h"
#include "device/kernels.h"

namespace shardlm {

// The most tokens in a piece of Linear, and queries in a piece of Attention.
constexpr int64_t max_linear_tokens = 258;
constexpr int64_t max_block_queries = 48;
// Linear is fastest on whole multiples of this many tokens.
constexpr int64_t linear_token_granule = 6;

// A thread's task within Linear.
struct LinearPiece {
  Range tokens;
  // They start on a strip.
  Range outputs;
  // How far the thread will likely go on, and so may fetch ahead.
  int64_t horizon = 0;
};

// Queries of one run that share a KV head, numbered token by token and then head by head.
struct QueryBlock {
  Run run;
  int64_t kv_head = 0;
  Range query_heads;
  Range queries;
};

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

  void (*top_candidates)(const TopCandidates& kernel, int64_t row);
};

// Null if this build or processor cannot run `isa`.
const SimdKernels* find_simd_kernels(Isa isa);

}  // namespace shardlm
