// Attention's first pass: it normalizes and rotates the heads, and stores keys and values.
#include <algorithm>

#include "device/cpu/attention/byte_cache-inl.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/matmul/product-inl.h"
#include "device/cpu/norm/standardize-inl.h"
#include "device/cpu/rope/rope-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

inline void position_head(const Attention& kernel, const Norm& norm, int64_t token, float* head) {
  if (norm.kind != NormKind::none) normalize(norm, head, kernel.cache.shape.head_dim, head);
  if (kernel.rotation.empty()) return;
  rotate(kernel.rotation.row<float>(token), kernel.rotation.columns / 2, 1, head);
}

template <class Element>
void store_head(const KvPages& cache, int64_t slot, int64_t head, const float* key,
                const float* value) {
  const KvShape shape = cache.shape;
  const int64_t position = slot % page_tokens;
  Element rounded_key[max_head_dim];
  Element rounded_value[max_head_dim];
  for (int64_t index = 0; index < shape.padded_head_dim(); index += lanes) {
    const int64_t left = std::max<int64_t>(0, shape.head_dim - index);
    store(load(key + index, left), rounded_key + index);
    store(load(value + index, left), rounded_value + index);
  }

  const PageHead<Element> page(cache, slot / page_tokens, head);
  // Each stays in one lane of successive lines, or takes one place in each lane of a line.
  Element* key_lane = page.keys + strip_offset<Element>(position, 0, shape.padded_head_dim());
  Element* value_line = page.values + strip_offset<Element>(0, position, page_tokens);
  for (int64_t first = 0; first < shape.padded_head_dim(); first += strip_rows) {
#pragma GCC unroll 16
    for (int64_t index = 0; index < strip_rows; index += per_lane<Element>) {
      hwy::CopyBytes<lane_bytes>(rounded_key + first + index,
                                 key_lane + ((first + index) * strip_rows));
    }
#pragma GCC unroll 16
    for (int64_t index = 0; index < strip_rows; ++index) {
      value_line[(first * page_tokens) + (index * per_lane<Element>)] =
          rounded_value[first + index];
    }
  }
}

// For one of `parts` parts of the heads.
inline void store_keys_and_values(const Attention& kernel, Range tokens, int64_t parts,
                                  int64_t part) {
  const KvShape shape = kernel.cache.shape;
  const Range query_heads = part_of(kernel.query_heads, 1, parts, part);
  const Range kv_heads = kernel.stores() ? part_of(shape.heads, 1, parts, part) : Range{};
  auto* store_one = shape.dtype == DType::f32 ? store_head<float> : store_head<Bf16>;
  if (shape.dtype == DType::i8) store_one = store_as_bytes;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    float* queries = kernel.qkv.row<float>(token);
    for (int64_t head = query_heads.begin; head < query_heads.end; ++head) {
      position_head(kernel, kernel.query_norm, token, queries + (head * shape.head_dim));
    }
    for (int64_t head = kv_heads.begin; head < kv_heads.end; ++head) {
      float* key = queries + ((kernel.query_heads + head) * shape.head_dim);
      position_head(kernel, kernel.key_norm, token, key);
      store_one(kernel.cache, kernel.batch.slots.row<int32_t>(0)[token], head, key,
                key + (shape.heads * shape.head_dim));
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
