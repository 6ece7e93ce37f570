// Phi-3 and Phi-4: Llama with one tensor for queries, keys and values, and one for the MLP's gate
// and values. Some turn only a part of each head, and the long ones have LongRoPE.
#include <initializer_list>

#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/llama_like.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

// Makes the parts slices of one tensor, one below another.
void fuse_rows(ModelSpec& spec, const std::string& module,
               std::initializer_list<ProjectionSpec> parts) {
  int64_t rows = 0;
  for (const ProjectionSpec& part : parts) {
    Parameter& weight = spec.parameters.at(part.weight);
    weight.name = module + ".weight";
    weight.first_row = rows;
    rows += weight.rows;
  }
  for (const ProjectionSpec& part : parts) {
    spec.parameters.at(part.weight).fused_rows = rows;
  }
}

}  // namespace

ModelSpec read_phi3(const JsonObject& config) {
  const LlamaSizes sizes = read_llama_sizes(
      config, {.vocabulary = 32064, .hidden = 3072, .mlp_width = 8192, .max_positions = 4096});
  for (const std::string_view key : {"attention_bias", "mlp_bias", "lm_head_bias"}) {
    require_switch(config, key, false);
  }
  require_number(config, "interpolate_factor", 1);
  require_number(config, "full_attn_mod", 1);
  // The long models name a window that no sequence fills.
  const int64_t window = read_sliding_window(config, 0);
  LlamaBuilder build(
      config, sizes,
      {.windows = std::vector(sizes.layers, window < sizes.max_positions ? window : 0),
       .epsilon = 1e-5,
       .padding_id = 32000},
      {read_partial_rope(config, sizes.head_dim, sizes.max_positions, 1, {.phi_context = 4096})});

  return build.finish([&](const std::string& module, int64_t index) {
    LayerSpec layer = build.block(module, index);
    const auto& attention = std::get<AttentionSpec>(layer.mixer);
    const auto& mlp = std::get<DenseMlpSpec>(layer.mlp);
    fuse_rows(build.spec(), module + ".self_attn.qkv_proj",
              {attention.query, attention.key, attention.value});
    fuse_rows(build.spec(), module + ".mlp.gate_up_proj", {mlp.gate.value(), mlp.up});
    return layer;
  });
}

}  // namespace shardlm
