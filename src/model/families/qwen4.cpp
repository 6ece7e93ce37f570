// Qwen4 has Qwen3.5's DeltaNet and gated attention, which an indexer makes sparse. In place of the
// residual and its norms it has several streams, which each branch and the head read through a
// gated mean.
#include <fmt/format.h>

#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/hybrid.h"
#include "model/families/ngrams.h"
#include "model/families/unsupported.h"

namespace shardlm {
namespace {

constexpr LlamaSizes qwen4_defaults{.vocabulary = 248320,
                                    .hidden = 2048,
                                    .mlp_width = 12288,
                                    .layers = 40,
                                    .query_heads = 16,
                                    .kv_heads = 2,
                                    .head_dim = 256,
                                    .max_positions = 32768};

StreamMixSpec add_stream_mix(LlamaBuilder& build, const JsonObject& config,
                             const std::string& module, bool adds) {
  ModelSpec& spec = build.spec();
  const int64_t width = spec.residual_columns();
  const int64_t rank = config.find("hc_lowrank", hidden_limits).value_or(320);
  StreamMixSpec mix{spec.streams, build.norm(module + ".hc_norm", width),
                    add_linear(spec, module + ".input_mix_weight_down", rank, width, false),
                    add_linear(spec, module + ".input_mix_weight_up", width, rank, false)};
  if (!adds) return mix;
  mix.shares = add_linear(spec, module + ".block_inject_weight", spec.streams, width, false);
  spec.parameters.at(mix.shares->weight).stays_unquantized = true;
  return mix;
}

IndexerSpec add_indexer(LlamaBuilder& build, const JsonObject& config, const std::string& module,
                        int64_t default_heads) {
  ModelSpec& spec = build.spec();
  require_number(config, "indexer_kv_heads", 1);
  const int64_t heads = config.find("indexer_n_heads", head_limits).value_or(default_heads);
  const int64_t width = config.find<int64_t>("indexer_head_dim", {1, max_head_dim}).value_or(256);
  if (const int64_t turned = 2 * std::ssize(spec.ropes.front().frequencies); turned > width) {
    config.fail("indexer_head_dim",
                fmt::format("is {}, but rope turns {} elements of each head", width, turned));
  }
  const int64_t group = config.find("indexer_compress_ratio", position_limits).value_or(4);
  if (page_tokens % group != 0) {
    config.refuse("indexer_compress_ratio",
                  fmt::format("a group must divide the {} positions of a KV page", page_tokens));
  }
  const int64_t budget = config.find<int64_t>("indexer_budget", {1, 1 << 16}).value_or(2048);
  if (budget % group != 0) {
    config.fail(
        "indexer_budget",
        fmt::format("is {}, which indexer_compress_ratio, {}, does not divide", budget, group));
  }

  const size_t first = spec.parameters.size();
  const IndexerSpec indexer{.head_dim = width,
                            .group_tokens = group,
                            .chosen_groups = budget / group,
                            .projection = add_linear(spec, module + ".index_qk_proj",
                                                     (heads + 1) * width, spec.hidden, false),
                            .query_norm = build.norm(module + ".q_layernorm", width),
                            .key_norm = build.norm(module + ".k_layernorm", width)};
  spec.parameters.at(indexer.projection.weight).stays_unquantized = true;
  // They get no gradient, and PyTorch's optimizers then skip their decay too.
  for (Parameter& parameter : std::span(spec.parameters).subspan(first)) {
    parameter.is_fixed = true;
  }
  return indexer;
}

Activation read_output_gate(const JsonObject& config) {
  const std::string_view key = config.has("output_gate_type") ? "output_gate_type" : "hidden_act";
  require_choice(config, key, {"sigmoid", "silu"});
  return config.find<std::string>(key) == "sigmoid" ? Activation::sigmoid : Activation::silu;
}

ModelSpec build_qwen4(const JsonObject& config, const HybridSizes& sizes,
                      int64_t default_indexer_heads) {
  const std::vector<bool> recurs = read_recurrent_layers(config, sizes.dense, /*has_indexer=*/true);
  const Activation output_gate = read_output_gate(config);
  LlamaBuilder build = hybrid_builder(config, sizes.dense, /*default_turned_part=*/1);
  ModelSpec& spec = build.spec();
  spec.streams = config.find<int64_t>("hc_count", {2, 64}).value_or(4);
  spec.final_mix = add_stream_mix(build, config, "model.hyper_connection_mixer", /*adds=*/false);

  return build.finish([&](const std::string& module, int64_t index) {
    LayerSpec layer{
        .mixer_streams = add_stream_mix(build, config, module + ".attn_hyper_connection", true),
        .mlp_streams = add_stream_mix(build, config, module + ".mlp_hyper_connection", true)};
    add_hybrid_branches(build, config, sizes, module, recurs[index], sizes.has_experts[index],
                        layer);
    if (auto* net = std::get_if<DeltaNetSpec>(&layer.mixer)) {
      net->gate_activation = output_gate;
    } else {
      std::get<AttentionSpec>(layer.mixer).indexer =
          add_indexer(build, config, module + ".self_attn.indexer", default_indexer_heads);
    }
    layer.ngrams = add_ngrams(build, config, recurs, module, index);
    return layer;
  });
}

}  // namespace

ModelSpec read_qwen4(const JsonObject& config) {
  if (config.is_set("ple_layer_ids")) {
    config.refuse("ple_layer_ids", "only Qwen4's mixtures of experts have n-gram embeddings");
  }
  const LlamaSizes sizes = read_llama_sizes(config, qwen4_defaults);
  return build_qwen4(config, {sizes, {}, std::vector(sizes.layers, false)},
                     /*default_indexer_heads=*/16);
}

ModelSpec read_qwen4_moe(const JsonObject& config) {
  HybridSizes sizes = read_hybrid_moe_sizes(config, qwen4_defaults, {.experts = 512, .chosen = 10});
  sizes.experts.normalizes = config.find<bool>("norm_topk_prob").value_or(true);
  return build_qwen4(config, sizes, /*default_indexer_heads=*/4);
}

}  // namespace shardlm
