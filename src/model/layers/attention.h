// Causal self-attention with grouped KV heads (GQA), cut by query heads. It keeps KV pages.
#pragma once

#include "model/layers/indexer.h"
#include "model/layers/layer.h"

namespace shardlm {

struct AttentionWeights;

struct AttentionSpec {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 1;
  // As in Attention::window.
  int64_t window = 0;
  // An index into ModelSpec::ropes.
  std::optional<int> rope;
  ProjectionSpec query;
  ProjectionSpec key;
  ProjectionSpec value;
  ProjectionSpec output;
  NormSpec query_norm;
  NormSpec key_norm;
  // Each head's rows of `query` are followed by as many more, whose sigmoid multiplies its output.
  bool gated = false;
  // As in AttentionHeads. Queries that grow have no norm.
  bool norms_span_heads = false;
  QueryGrowth growth;
  // As in Attention::sinks.
  std::optional<ParameterId> sinks;
  // As in AttentionHeads. With the second there is no `value`, and with the third no `key` either.
  NormSpec value_norm;
  bool values_are_keys = false;
  std::optional<int64_t> kv_layer;
  // That layer's query heads, if it has another number of them.
  std::optional<int64_t> lender_heads;
  // It makes the layer sparse, which then has no window.
  std::optional<IndexerSpec> indexer;

  LayerTraits traits() const;
  std::string describe() const;
  AttentionWeights arrange(const Arranger& arranger) const;
};

struct AttentionWeights {
  AttentionSpec spec;
  // The columns of the heads' output that each rank computes.
  Split outputs;
  Range query_heads;
  // Those that the query heads use. Another rank may hold some of them too.
  Range kv_heads;
  // Gated attention's gates come last.
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection output;
  Tensor sinks;
  Norm value_norm;
  // A rank with no heads has none.
  std::optional<Indexer> indexer;

  MixerState state() const;
  Value forward(Pass& pass, const Branch& branch) const;
};

}  // namespace shardlm
