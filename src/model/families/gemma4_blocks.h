// Gemma 4's attention and its block, which its drafter has too.
#pragma once

#include <array>

#include "model/families/llama_like.h"

namespace shardlm {

LlamaSizes read_gemma4_sizes(const JsonObject& config, int64_t default_positions);

class Gemma4Attention {
 public:
  Gemma4Attention(const JsonObject& config, const LlamaSizes& sizes, int64_t default_window,
                  bool has_no_keys = false);

  // The global layers', then the local ones'.
  const std::vector<ConfiguredRope>& ropes() const { return ropes_; }
  AttentionSpec add(LlamaBuilder& build, const std::string& module, int64_t layer) const;

 private:
  struct Heads {
    int64_t kv_heads = 0;
    int64_t head_dim = 0;
    bool operator==(const Heads&) const = default;
  };

  // As an index into ropes().
  int kind_of(int64_t layer) const { return windows_.at(layer) == 0 ? 0 : 1; }
  void read_heads_by_layer(const JsonObject& config);
  std::optional<int64_t> find_kv_layer(int64_t layer) const;

  LlamaSizes sizes_;
  std::vector<int64_t> windows_;
  std::array<Heads, 2> heads_;
  std::vector<ConfiguredRope> ropes_;
  bool has_bias_;
  bool values_are_keys_;
  int64_t first_shared_layer_;
};

LayerSpec add_gemma4_block(LlamaBuilder& build, const std::string& module,
                           const AttentionSpec& mixer, const DenseMlpSpec& mlp);

}  // namespace shardlm
