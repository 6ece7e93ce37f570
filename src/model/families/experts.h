// A mixture of experts, as Qwen's checkpoints name its parts.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/families/llama_like.h"

namespace shardlm {

struct ExpertSizes {
  int64_t experts = 0;
  int64_t chosen = 0;
  int64_t width = 0;
  // 0: no expert is shared.
  int64_t shared_width = 0;
  bool normalizes = false;
  // Its name within the module.
  std::string_view router = ".gate";
  // As StackedPlace::is_only_form.
  bool is_only_stacked = false;
};

// Reads the counts and the routed experts' width. There may be no experts at all.
ExpertSizes read_expert_sizes(const JsonObject& config, const ExpertSizes& defaults,
                              int64_t layers);

// Which layers have them, by `decoder_sparse_step` and `mlp_only_layers`.
std::vector<bool> read_expert_layers(const JsonObject& config, const ExpertSizes& sizes,
                                     int64_t layers);

ExpertsSpec add_experts(LlamaBuilder& build, const std::string& module, const ExpertSizes& sizes,
                        Activation activation);

}  // namespace shardlm
