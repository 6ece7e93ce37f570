// Where a block of a SelfAttention's kernels finds its sequence and its head.
#pragma once

#include "device/cuda/attention/heads.h"
#include "device/cuda/common.h"
#include "device/ops/attention.h"

namespace shardlm::gpu {

// Each grid is (sequences x heads) x blocks of tokens, over either query heads or KV heads.
struct Sequences {
  SelfAttention attention;
  int head_dim = static_cast<int>(attention.head_dim);
  int query_heads = static_cast<int>(attention.queries.columns / head_dim);
  int kv_heads = static_cast<int>(attention.keys.columns / head_dim);
  int group_size = query_heads / kv_heads;

  struct Place {
    Run run;
    int head;
  };

  Grid grid(int heads, int block_tokens, int threads, int64_t shared_bytes) const {
    return {.x = (attention.bounds.columns - 1) * heads,
            .y = divide_up(attention.longest_sequence, block_tokens),
            .threads = threads,
            .shared_bytes = shared_bytes};
  }

  GPU_FUNCTION Place place(int heads) const {
    const int32_t* bounds = row_of<int32_t>(attention.bounds, 0) + (block_index().x / heads);
    return {{.first_token = bounds[0], .tokens = bounds[1] - bounds[0]}, block_index().x % heads};
  }

  template <class Element = Bf16>
  GPU_FUNCTION Element* head_of(const Tensor& tensor, int token, int head) const {
    return row_of<Element>(tensor, token) + (head * head_dim);
  }

  GPU_FUNCTION float& log_sum(int token, int head) const {
    return row_of<float>(attention.log_sums, head)[token];
  }

  // The positions that attend to the key at `position`, in a sequence that never ends.
  GPU_FUNCTION Span seeing(int position) const {
    constexpr int far = 1 << 30;
    const bool is_cut = attention.window > 0 && attention.window < far;
    return {position, position + (is_cut ? static_cast<int>(attention.window) : far)};
  }
};

// What the keys' gradient needs to know of a query. A stream's padding has room for one.
struct alignas(sizeof(Chunk)) QueryNote {
  float log2_sum;
  // The output times its gradient, which is the softmax's mean of the probabilities' gradients.
  float mean_gradient;
};

// The queries' gradient comes first, and leaves the notes. Each gradient then has one writer, at
// the price of computing the probabilities twice.
struct SequenceGradients : Sequences {
  Tensor output_gradient;
  Tensor query_gradient;
  Tensor key_gradient;
  Tensor value_gradient;
  QueryNote* notes;

  GPU_FUNCTION QueryNote& note(int token, int head) const {
    return notes[(head * attention.queries.rows) + token];
  }
};

}  // namespace shardlm::gpu
