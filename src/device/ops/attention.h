// Attention: inference's, over a paged KV cache, and training's, with its gradient.
#pragma once

#include <limits>

#include "device/ops/norm.h"
#include "device/storage.h"
#include "device/tensor.h"

namespace shardlm {

constexpr int64_t max_head_dim = 512;
constexpr int64_t max_gpu_head_dim = 256;

// In a step of up to so many tokens, every device gives a token the bits that it would get if each
// of the step's runs had one token. So drafts change nothing there.
constexpr int64_t short_step_tokens = 16;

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

// Sparse attention, which only CPUs have, and never with a window. A sequence's positions form
// groups. Once a token has more complete groups than it may choose, it sees only those it lists.
struct Sparsity {
  // It divides page_tokens.
  int64_t group_tokens = 1;
  // i32 [tokens, chosen groups + 1] or none. Complete groups in ascending order, and last the group
  // of the position after the token's. The rows of tokens that see everything are not used.
  Tensor groups;

  // The first position that does not see everything.
  int64_t first_sparse() const {
    if (groups.empty()) return std::numeric_limits<int32_t>::max();
    return (groups.columns * group_tokens) - 1;
  }
  bool is_dense_at(int64_t position) const { return position < first_sparse(); }
  int64_t count_seen(int64_t position) const {
    if (is_dense_at(position)) return position + 1;
    return ((groups.columns - 1) * group_tokens) + ((position + 1) % group_tokens);
  }
};

// Causal attention. Normalizes each head of the queries and keys, rotates them, stores the keys
// and values in the cache, then attends to what the cache holds. With a bf16 cache a device may
// round queries and probabilities to bf16, and with an i8 cache to 16 bits.
struct Attention {
  static constexpr const char* name = "attend";
  // [tokens, (query_heads + 2 * KV heads) * head_dim]: queries, keys, values. May be overwritten.
  // On CPUs it may have the queries alone, and nothing is stored then.
  Tensor qkv;
  int64_t query_heads = 0;
  // Query head h uses KV head (group_offset + h) / group_size, since a rank's heads may start
  // inside a group, or on CPUs past the first.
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
  // f32 or bf16 [tokens, query_heads * head_dim]. A GPU refuses any dtype but the cache's.
  Tensor output;
  // [1, query_heads] or none: for each head one more score, already scaled, whose value is zero.
  // Only CPUs have sinks.
  Tensor sinks;
  Sparsity sparsity;

  bool stores() const { return qkv.columns > output.columns; }
};

// Causal attention within each of several whole sequences that lie end to end. With bf16 a device
// may round probabilities, and their gradients, to bf16.
struct SelfAttention {
  static constexpr const char* name = "attention";
  Tensor queries;  // narrow [tokens, query heads * head_dim]
  Tensor keys;     // narrow [tokens, KV heads * head_dim]; the KV heads divide the query heads
  Tensor values;   // like the keys
  int64_t head_dim = 0;  // at most max_head_dim
  float scale = 1;
  int64_t window = 0;  // as in Attention
  // Dense i32 [1, sequences + 1]: each sequence's first token, then the count of tokens. No
  // sequence is empty.
  Tensor bounds;
  int64_t longest_sequence = 0;
  Tensor output;    // narrow, like the queries
  Tensor log_sums;  // dense [query heads, tokens]: log(sum(exp(scaled scores)))
  Tensor sinks;     // narrow, and otherwise as in Attention
  Sparsity sparsity;
};

struct SelfAttentionGradient {
  static constexpr const char* name = "attention gradient";
  SelfAttention forward;  // after it has run
  Tensor output_gradient;
  // Narrow, and replaced.
  Tensor query_gradient;
  Tensor key_gradient;
  Tensor value_gradient;
  // With sinks, [tokens, query heads]: each token's term of their gradient.
  Tensor sink_gradients;
};

}  // namespace shardlm
