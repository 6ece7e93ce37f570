// The arguments of each kernel, and what it computes. All tensors are in the device's memory, may
// have any stride and alignment unless stated, and are f32 unless stated. Sums are kept in f32.
// A kernel with an empty output does nothing.
#pragma once

#include <cstdint>

#include "device/storage.h"
#include "device/tensor.h"

namespace shardlm {

// output[t] = table[ids[t] - first_id], or zeros where the table has no such row.
struct Embed {
  Matrix table;
  int64_t first_id = 0;
  Tensor ids;  // i32 [1, tokens]
  // Adds to the output instead of replacing it.
  bool accumulate = false;
  Tensor output;  // [tokens, table columns]
};

// output[r] = input[indices[r]]
struct SelectRows {
  Tensor input;
  Tensor indices;  // i32 [1, output rows]
  Tensor output;
};

enum class NormKind { none, rms, layer };

struct Norm {
  NormKind kind = NormKind::none;
  float epsilon = 0;
  Tensor weight;  // [1, width]
  Tensor bias;    // [1, width] or none
  // Added to the weight, in f32. Only Normalize and its gradient take one.
  float weight_offset = 0;
};

enum class Activation { none, relu, gelu, gelu_tanh, silu };

// With y = weights * norm(input) + bias, the output is activation(y), or for a gated matrix
// activation(y's first half) * y's second half. With bf16 weights a device may round the
// normalized input to bf16. With quantized weights it may round it as device/quantization.h says.
struct Linear {
  Tensor input;  // [tokens, columns]; f32, or with no norm the weights' activation dtype
  Norm norm;
  Matrix weights;
  Tensor bias;  // [1, matrix rows] or none
  Activation activation = Activation::none;
  // Adds to an f32 output instead of replacing it.
  bool accumulate = false;
  Tensor output;  // [tokens, outputs]; f32 or the weights' activation dtype; apart from the input
};

// With angle = f32(positions[t]) * frequencies[i], rounded to f32:
// output[t] = scale * (cos(angle) for each i, then sin(angle) for each i).
struct RopeAngles {
  Tensor positions;    // i32 [1, tokens]
  Tensor frequencies;  // [1, pairs]
  float scale = 1;
  Tensor output;  // [tokens, 2 * pairs]
};

// Consecutive tokens of one sequence within a step.
struct Run {
  int32_t first_token = 0;  // among the step's tokens
  int32_t tokens = 0;
  int32_t position = 0;    // of the first token in its sequence
  int32_t first_page = 0;  // where the sequence's pages start in Batch::pages
  bool operator==(const Run&) const = default;
};

// Where a step's tokens belong. The runs are in token order and cover every token. All are dense.
struct Batch {
  Tensor runs;   // i32 [runs, 4]: a Run in each row
  Tensor slots;  // i32 [1, tokens]: page * page_tokens + position % page_tokens
  Tensor pages;  // i32 [1, any]: each run's pages, from position 0 through its last token
  int64_t longest_run = 0;
};

// Causal attention. Normalizes each head of the queries and keys, rotates them, stores the keys
// and values in the cache, then attends to what the cache holds. With a bf16 cache a device may
// round queries and probabilities to bf16.
struct Attention {
  // [tokens, (query_heads + 2 * KV heads) * head_dim]: queries, keys, values. May be overwritten.
  Tensor qkv;
  int64_t query_heads = 0;
  // Query head h uses KV head (group_offset + h) / group_size, since a rank's heads may start
  // inside a group.
  int64_t group_size = 1;
  int64_t group_offset = 0;
  Norm query_norm;  // rms or none, over head_dim
  Norm key_norm;
  // RopeAngles' output or none. It turns the element pairs (i, i + pairs) of a head, and leaves
  // those from 2 * pairs on alone.
  Tensor rotation;
  float scale = 1;
  // A token sees this many positions, its own included. 0: all before it.
  int64_t window = 0;
  Batch batch;
  KvPages cache;
  Tensor output;  // [tokens, query_heads * head_dim] in the cache's dtype
};

constexpr int64_t max_head_dim = 256;
constexpr int64_t max_candidates = 64;

// For each row of logits: the largest few, in falling order with ties to the lowest id, and
// log(sum(exp(logits))), which is not finite if any logit is NaN or +infinity.
struct TopCandidates {
  Tensor logits;    // [rows, vocabulary]
  Tensor ids;       // i32 [rows, count], with 1 <= count <= min(max_candidates, vocabulary)
  Tensor values;    // [rows, count]
  Tensor log_sums;  // [rows, 1]
  // Only on the host, and optional: [rows, 2 * blocks], a BlockSum of device/logit_blocks.h each.
  Tensor block_sums;
};

}  // namespace shardlm
