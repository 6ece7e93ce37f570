// The layout of the KV cache, and what happens to a head before attention: its norm, its rotation,
// and its move into the cache.
#pragma once

#include "device/cuda/common.h"
#include "device/ops/attention.h"

namespace shardlm::gpu {

constexpr int page_keys = page_tokens;

// The integers from `begin` up to, and without, `end`, in registers of 32 bits.
struct Span {
  int begin;
  int end;

  constexpr bool contains(int index) const { return begin <= index && index < end; }
};

// The positions that the token at `position` attends to. A window of 0 is none.
GPU_FUNCTION Span visible_from(int position, int64_t window) {
  const bool is_cut = window > 0 && window <= position;
  return {is_cut ? position + 1 - static_cast<int>(window) : 0, position + 1};
}

// An Attention whose cache holds Elements. A page is [KV heads][keys, values][page_keys][width].
template <class Element>
struct Heads {
  Attention attention;
  // head_dim with its padding, which holds zeros.
  int width;

  GPU_FUNCTION int head_dim() const { return static_cast<int>(attention.cache.shape.head_dim); }
  GPU_FUNCTION int query_heads() const { return static_cast<int>(attention.query_heads); }
  GPU_FUNCTION int kv_heads() const { return static_cast<int>(attention.cache.shape.heads); }
  GPU_FUNCTION int page_elements() const { return page_keys * width; }

  GPU_FUNCTION int kv_head_of(int query_head) const {
    return static_cast<int>(attention.group_offset + query_head) /
           static_cast<int>(attention.group_size);
  }

  // The query heads that use a KV head.
  GPU_FUNCTION Span group_of(int kv_head) const {
    const auto size = static_cast<int>(attention.group_size);
    const int begin = (kv_head * size) - static_cast<int>(attention.group_offset);
    return {std::max(begin, 0), std::min(begin + size, query_heads())};
  }

  GPU_FUNCTION Run run(int index) const { return row_of<Run>(attention.batch.runs, 0)[index]; }

  GPU_FUNCTION Run run_of(int token) const {
    if (attention.batch.runs.rows == attention.qkv.rows) return run(token);
    int low = 0;
    auto high = static_cast<int>(attention.batch.runs.rows);
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (run(middle).first_token <= token ? low : high) = middle;
    }
    return run(low);
  }

  // The values follow page_elements() later.
  GPU_FUNCTION Element* keys_in(int64_t page, int kv_head) const {
    auto* pages = reinterpret_cast<Element*>(attention.cache.data);
    return pages + (((page * kv_heads()) + kv_head) * 2 * page_elements());
  }

  GPU_FUNCTION const Element* keys_of(const Run& run, int page_index, int kv_head) const {
    return keys_in(row_of<int32_t>(attention.batch.pages, 0)[run.first_page + page_index], kv_head);
  }

  // Where a head of qkv, past the queries, goes in the cache.
  GPU_FUNCTION Element* cache_row(int slot, int head) const {
    const bool is_value = head >= query_heads() + kv_heads();
    const int kv_head = head - query_heads() - (is_value ? kv_heads() : 0);
    const int offset = (is_value ? page_elements() : 0) + (slot % page_keys * width);
    return keys_in(slot / page_keys, kv_head) + offset;
  }

  GPU_FUNCTION int slot_of(int token) const {
    return row_of<int32_t>(attention.batch.slots, 0)[token];
  }

  // A warp writes one head of qkv as `width` Elements, which is at most `max_width`.
  template <int max_width>
  GPU_FUNCTION void prepare(int token, int head, Element* target) const {
    constexpr int slots = max_width / warp_lanes;
    const bool is_value = head >= query_heads() + kv_heads();
    const Norm& norm = head < query_heads() ? attention.query_norm : attention.key_norm;
    const bool is_normed = !is_value && norm.kind != NormKind::none;
    const int pairs = is_value ? 0 : static_cast<int>(attention.rotation.columns / 2);
    const float* source = row_of<float>(attention.qkv, token) + (int64_t{head} * head_dim());
    const float* weight = row_of<float>(norm.weight, 0);

    // The norm's scale is one number for the head, so it can come after the rotation.
    std::array<float, slots> values;
    float squares = 0;
    GPU_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      const int index = (slot * warp_lanes) + lane_index();
      const bool is_inside = index < head_dim();
      const bool is_turned = index < 2 * pairs;
      const bool is_first = index < pairs;
      const int pair = is_first ? index : index - pairs;
      const int partner = is_first ? index + pairs : pair;
      const float own = is_inside ? source[index] : 0.0F;
      const float other = is_turned ? source[partner] : 0.0F;
      const float own_weight = is_normed && is_inside ? weight[index] : 1.0F;
      const float other_weight = is_normed && is_turned ? weight[partner] : 1.0F;
      const float cosine = is_turned ? row_of<float>(attention.rotation, token)[pair] : 1.0F;
      const float sine = is_turned ? row_of<float>(attention.rotation, token)[pairs + pair] : 0.0F;
      squares += own * own;
      values[slot] =
          (own * own_weight * cosine) + (other * other_weight * (is_first ? -sine : sine));
    }
    float scale = 1;
    if (is_normed) {
      scale = inverse_root((warp_sum(squares) / static_cast<float>(head_dim())) + norm.epsilon);
    }
    GPU_UNROLL
    for (int slot = 0; slot < slots; ++slot) {
      const int index = (slot * warp_lanes) + lane_index();
      if (index < width) {
        store(target + index, values[slot] * scale);
      }
    }
  }
};

// A warp for each head of each token.
template <class Element, int max_width>
struct PrepareHeadsKernel {
  static constexpr int warps = 8;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 4;

  Heads<Element> heads;
  Tensor queries;  // [tokens, query heads * width]

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int token = block_index().x;
    const int head = (block_index().y * warps) + warp_index();
    if (head >= heads.query_heads() + (2 * heads.kv_heads())) {
      return;
    }
    Element* target = head < heads.query_heads()
                          ? row_of<Element>(queries, token) + (int64_t{head} * heads.width)
                          : heads.cache_row(heads.slot_of(token), head);
    heads.template prepare<max_width>(token, head, target);
  }
};

}  // namespace shardlm::gpu
