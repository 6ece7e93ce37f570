// The layout that Llama and its descendants share: RMS norms, rotary attention with grouped KV
// heads, and a gated MLP.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/json_object.h"
#include "model/families/rope.h"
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
  // As in AttentionSpec.
  bool gated_attention = false;
  // The Parameter::offset of every norm's weight.
  float norm_offset = 0;
  // Whether the head is tied if the config does not say.
  bool ties_head = false;
  // These two are likewise for a config that does not say.
  double epsilon = 1e-6;
  std::optional<int64_t> padding_id;
};

// Makes the parts of such a model, and enters their parameters in its table. `module` is a part's
// name in a checkpoint.
class LlamaBuilder {
 public:
  // Starts with the embedding. Attention uses the first of the ropes.
  LlamaBuilder(const JsonObject& config, const LlamaSizes& sizes, LlamaOptions options,
               std::vector<ConfiguredRope> ropes);

  // For parameters that these functions do not make.
  ModelSpec& spec() { return spec_; }

  NormSpec norm(const std::string& module, int64_t width);
  NormSpec norm(const std::string& module) { return norm(module, sizes_.hidden); }
  AttentionSpec attention(const std::string& module, int64_t layer);
  DenseMlpSpec mlp(const std::string& module, int64_t width, Activation activation);
  DenseMlpSpec mlp(const std::string& module);
  // Llama's own block, or that with experts in place of its MLP.
  LayerSpec block(const std::string& module, int64_t layer,
                  const std::function<ExpertsSpec()>& make_experts = nullptr);

  // Adds `make_layer(module, index)` for each layer, then the final norm and the head.
  ModelSpec finish(const std::function<LayerSpec(const std::string&, int64_t)>& make_layer);

 private:
  const JsonObject& config_;
  LlamaSizes sizes_;
  LlamaOptions options_;
  ModelSpec spec_;
};

LlamaSizes read_llama_sizes(const JsonObject& config, const LlamaSizes& defaults);

// `sliding_window`, or 0 if it is null.
int64_t read_sliding_window(const JsonObject& config, int64_t if_absent = 4096);

// Which layers `layer_types` gives this type. The others must be full_attention, or have a name for
// which `is_full` holds.
std::vector<bool> read_layer_types(const JsonObject& config, int64_t layers, std::string_view type,
                                   bool (*is_full)(std::string_view) = nullptr);

// Gives `window` to the layers that `layer_types` marks, or without that key to those from
// `first_sliding_layer` on.
std::vector<int64_t> read_layer_windows(const JsonObject& config, int64_t layers, int64_t window,
                                        int64_t first_sliding_layer);

// Likewise, but without that key to the layers for which `slides(layer)` holds.
std::vector<int64_t> read_layer_windows(const JsonObject& config, int64_t layers, int64_t window,
                                        const std::function<bool(int64_t)>& slides);

// With Llama's own layers and one rope.
ModelSpec build_llama_like(const JsonObject& config, const LlamaSizes& sizes,
                           const LlamaOptions& options);

}  // namespace shardlm
