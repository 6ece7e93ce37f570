// The layout that Qwen3-Next and Qwen3.5 share: Gated DeltaNet layers between layers of gated
// attention, which turn only a part of each head. Its norms' weights count from one.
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

ModelSpec build_hybrid(const JsonObject& config, const HybridSizes& sizes);

// Adds a prediction head to that model. Its one block drafts every token.
ModelSpec add_hybrid_head(const JsonObject& config, const HybridSizes& sizes, ModelSpec spec);

}  // namespace shardlm
