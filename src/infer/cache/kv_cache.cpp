#include "infer/cache/kv_cache.h"

#include "device/arena.h"

namespace shardlm {

KvCache lay_out_kv_cache(const WeightLayout& weights, CacheSize size, std::byte* memory) {
  Arena arena(memory);
  KvCache cache;
  const auto add = [&](int64_t index, const LayerWeights& layer) {
    const MixerState state = std::visit([](const auto& kind) { return kind.state(); }, layer.mixer);
    const KvShape shape{state.kv_heads, state.head_dim, weights.kv_dtype};
    const bool is_local = state.window > 0;
    const int64_t pages = is_local ? size.window_pages : size.pages;
    // A choice is all or nothing, so an indexer's keys are never cut to 8 bits.
    IndexShape keys = state.index;
    keys.dtype = weights.kv_dtype == DType::f32 ? DType::f32 : DType::bf16;
    cache.layers[index] = {
        {shape, arena.take(pages * shape.page_bytes())},
        is_local,
        {state.recurrent, arena.take(size.states * state.recurrent.slot_bytes())},
        {keys, arena.take(pages * keys.page_bytes())}};
    if (layer.ngrams) {
      const HistoryShape history = layer.ngrams->history;
      cache.layers[index].history = {history, arena.take(size.states * history.slot_bytes())};
    }
  };
  int64_t index = weights.layer_range.begin;
  for (const LayerWeights& layer : weights.layers) {
    add(index++, layer);
  }
  if (const auto& head = weights.prediction_head) add(head->layer, head->block);
  cache.bytes = arena.used_bytes();
  return cache;
}

}  // namespace shardlm
