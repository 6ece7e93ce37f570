#include "infer/cache/kv_cache.h"

#include "device/arena.h"

namespace shardlm {

KvCache lay_out_kv_cache(const WeightLayout& weights, CacheSize size, std::byte* memory) {
  Arena arena(memory);
  KvCache cache{.first_layer = weights.layer_range.begin};
  for (const LayerWeights& layer : weights.layers) {
    if (const auto* net = std::get_if<DeltaNetWeights>(&layer.mixer)) {
      const StateShape shape = net->state_shape();
      cache.layers.push_back({.states = {shape, arena.take(size.states * shape.slot_bytes())}});
      continue;
    }
    const auto& attention = std::get<AttentionWeights>(layer.mixer);
    const KvShape shape{attention.kv_heads.size(), attention.spec.head_dim,
                        activation_dtype(attention.qkv.matrix.shape.format)};
    const bool is_local = attention.spec.window > 0;
    const int64_t pages = is_local ? size.window_pages : size.pages;
    cache.layers.push_back({{shape, arena.take(pages * shape.page_bytes())}, is_local});
  }
  cache.bytes = arena.used_bytes();
  return cache;
}

}  // namespace shardlm
