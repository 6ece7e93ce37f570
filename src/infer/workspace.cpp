#include "infer/workspace.h"

#include <algorithm>

#include "device/arena.h"

namespace shardlm {

Activations lay_out_activations(const ModelSpec& spec, const WeightLayout& weights,
                                StepLimits limits, std::byte* memory) {
  int64_t projected_columns = 0;
  int64_t gathered_columns = 0;
  for (const LayerWeights& layer : weights.layers) {
    const auto& attention = std::get<AttentionWeights>(layer.mixer);
    projected_columns = std::max(projected_columns, attention.qkv.matrix.shape.outputs);
    gathered_columns = std::max({gathered_columns, attention.outputs.total(),
                                 std::get<DenseMlpWeights>(layer.mlp).up.outputs.total()});
  }

  Arena arena(memory);
  const DType rounded = activation_dtype(weights.format);
  Activations activations{
      .residual = arena.take(DType::f32, limits.tokens, spec.hidden),
      .projected = arena.take(DType::f32, limits.tokens, projected_columns),
      .gathered = arena.take(rounded, limits.tokens, gathered_columns),
      .predicting = arena.take(DType::f32, limits.sequences, spec.hidden),
      .logits = arena.take(DType::f32, limits.sequences, weights.outer.head.outputs.total()),
  };
  for (const RopeSpec& rope : spec.ropes) {
    const int64_t pairs = std::ssize(rope.frequencies);
    activations.frequencies.push_back(arena.take(DType::f32, 1, pairs));
    activations.rotations.push_back(arena.take(DType::f32, limits.tokens, 2 * pairs));
  }
  activations.bytes = arena.used_bytes();
  return activations;
}

KvCache lay_out_kv_cache(const WeightLayout& weights, int64_t pages, std::byte* memory) {
  Arena arena(memory);
  KvCache cache{.first_layer = weights.layer_range.begin};
  for (const LayerWeights& layer : weights.layers) {
    const auto& attention = std::get<AttentionWeights>(layer.mixer);
    const KvShape shape{attention.kv_heads.size(), attention.spec.head_dim,
                        activation_dtype(attention.qkv.matrix.shape.format)};
    cache.layers.push_back({shape, arena.take(pages * shape.page_bytes())});
  }
  cache.bytes = arena.used_bytes();
  return cache;
}

}  // namespace shardlm
