// The layout that Llama and its descendants share: RMS norms, rotary attention with grouped KV
// heads, and a gated MLP.
#pragma once

#include <cstdint>
#include <vector>

#include "formats/json_object.h"
#include "model/spec.h"

namespace shardlm {

struct LlamaSizes {
  int64_t vocabulary = 0;
  int64_t hidden = 4096;
  int64_t mlp_width = 0;
  int64_t layers = 32;
  int64_t query_heads = 32;
  // As a default, 0 means one for each query head.
  int64_t kv_heads = 0;
  // As a default, 0 means hidden / query_heads.
  int64_t head_dim = 0;
  int64_t max_positions = 0;
};

struct LlamaOptions {
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  // An RMS norm over each head of the queries and keys.
  bool head_norms = false;
  // AttentionSpec::window for each layer, or empty if none has one.
  std::vector<int64_t> windows;
};

LlamaSizes read_llama_sizes(const JsonObject& config, const LlamaSizes& defaults);

// `sliding_window`: 0 if it is null, 4096 if it is left out.
int64_t read_sliding_window(const JsonObject& config);

// Gives `window` to the layers that `layer_types` marks, or without that key to those from
// `first_sliding_layer` on.
std::vector<int64_t> read_layer_windows(const JsonObject& config, int64_t layers, int64_t window,
                                        int64_t first_sliding_layer);

ModelSpec build_llama_like(const JsonObject& config, const LlamaSizes& sizes,
                           const LlamaOptions& options);

}  // namespace shardlm
