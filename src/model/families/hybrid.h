// The layout that Qwen3-Next, Qwen3.5 and Qwen4 share: Gated DeltaNet layers between layers of
// gated attention, which turn only a part of each head. Its norms' weights count from one.
#pragma once

#include <vector>

#include "model/families/experts.h"

namespace shardlm {

struct HybridSizes {
  LlamaSizes dense;
  ExpertSizes experts;
  // For each layer.
  std::vector<bool> has_experts;
  // As in DeltaNetSpec.
  bool is_fused_by_key_head = false;
};

// Of a model whose every layer has experts, and shares one.
HybridSizes read_hybrid_moe_sizes(const JsonObject& config, const LlamaSizes& defaults,
                                  ExpertSizes expert_defaults);

// Whether it is one of the names that Qwen4's layers of attention have had in `layer_types`.
bool is_indexed_type(std::string_view layer_type);
std::vector<bool> read_recurrent_layers(const JsonObject& config, const LlamaSizes& sizes,
                                        bool has_indexer = false);

LlamaBuilder hybrid_builder(const JsonObject& config, const LlamaSizes& sizes,
                            double default_turned_part = 0.25);

// Gives the layer its mixer and its MLP.
void add_hybrid_branches(LlamaBuilder& build, const JsonObject& config, const HybridSizes& sizes,
                         const std::string& module, bool recurs, bool has_experts,
                         LayerSpec& layer);

ModelSpec build_hybrid(const JsonObject& config, const HybridSizes& sizes);

// Adds a prediction head to that model. Its one block drafts every token.
ModelSpec add_hybrid_head(const JsonObject& config, const HybridSizes& sizes, ModelSpec spec);

}  // namespace shardlm
