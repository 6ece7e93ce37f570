#include "model/families/unsupported.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <string>
#include <variant>
#include <vector>

#include "model/families/hybrid.h"

namespace shardlm {
namespace {

// With nothing for `ours`, the key has no value that is implemented.
[[noreturn]] void refuse_value(const JsonObject& config, std::string_view key,
                               std::string_view ours = {}) {
  config.refuse(key,
                fmt::format("{} implemented. If the model does not depend on it, remove the key",
                            ours.empty() ? "that is not" : fmt::format("only {} is", ours)));
}

void refuse_if_set(const JsonObject& config, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    if (config.is_set(key)) refuse_value(config, key);
  }
}

std::string_view layer_type_of(const LayerSpec& layer) {
  const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
  if (attention == nullptr) return "linear_attention";
  return attention->window == 0 ? "full_attention" : "sliding_attention";
}

// Some families lay out their layers by other keys alone.
void check_layer_types(const JsonObject& config, const ModelSpec& spec) {
  if (!config.has("layer_types")) return;
  const auto names = config.get<std::vector<std::string>>("layer_types");
  for (size_t layer = 0; layer < std::min(names.size(), spec.layers.size()); ++layer) {
    const std::string_view ours = layer_type_of(spec.layers[layer]);
    if (names[layer] == ours) continue;
    if (ours == "full_attention" && spec.streams > 1 && is_indexed_type(names[layer])) continue;
    config.fail("layer_types",
                fmt::format("has \"{}\" for layer {}, but only {} is implemented there",
                            printable(names[layer]), layer, ours));
  }
}

void check_attention(const JsonObject& config, const AttentionSpec& attention) {
  require_switch(config, "attn_output_gate", attention.gated);
  for (const std::string_view key : {"qk_layernorm", "use_qk_norm"}) {
    require_switch(config, key, attention.query_norm.weight.has_value());
  }
}

void check_positions(const JsonObject& config, const ModelSpec& spec) {
  refuse_if_set(config, {"alibi", "use_alibi", "rope_interleave", "rope_interleaved",
                         "rope_traditional", "llama_4_scaling"});
  if (spec.family != "smollm3") refuse_if_set(config, {"no_rope_layers", "no_rope_layer_interval"});
  require_number(config, "rotary_pct", 1);
  for (const std::string_view key : {"rope_parameters", "rope_scaling"}) {
    if (!config.is_set(key)) continue;
    if (spec.ropes.empty()) refuse_value(config, key);
    if (spec.family == "ministral3") continue;
    refuse_if_set(config.get<JsonObject>(key), {"llama_4_scaling_beta"});
  }
  if (spec.ropes.empty()) {
    require_choice(config, "position_embedding_type", {"absolute", "learned_absolute"});
  } else {
    require_choice(config, "position_embedding_type", {"rope", "rotary"});
  }
}

void refuse_multipliers(const JsonObject& config) {
  refuse_if_set(config, {"attention_multiplier"});
  for (const std::string_view key :
       {"embedding_multiplier", "logits_scaling", "residual_multiplier"}) {
    require_number(config, key, 1);
  }
}

void check_routing(const JsonObject& config) {
  require_choice(config, "scoring_func", {"softmax"});
  require_choice(config, "topk_method", {"greedy"});
  require_number(config, "routed_scaling_factor", 1);
  require_number(config, "n_group", 1);
}

}  // namespace

void require_switch(const JsonObject& config, std::string_view key, bool ours) {
  if (config.has(key) && config.is_set(key) != ours) {
    refuse_value(config, key, fmt::to_string(ours));
  }
}

void require_number(const JsonObject& config, std::string_view key, double ours) {
  if (config.find<double>(key).value_or(ours) != ours) {
    refuse_value(config, key, fmt::to_string(ours));
  }
}

void require_choice(const JsonObject& config, std::string_view key,
                    std::initializer_list<std::string_view> ours) {
  if (config.has(key) && std::ranges::count(ours, config.get<std::string>(key)) == 0) {
    refuse_value(config, key, fmt::to_string(fmt::join(ours.begin(), ours.end(), " or ")));
  }
}

void refuse_sliding_window(const JsonObject& config, int64_t max_positions) {
  if (!config.find<bool>("use_sliding_window").value_or(true)) return;
  if (config.find<int64_t>("sliding_window").value_or(max_positions) < max_positions) {
    refuse_value(config, "sliding_window", "full attention");
  }
}

void refuse_unimplemented_keys(const JsonObject& config, const ModelSpec& spec) {
  refuse_if_set(config,
                {"attn_logit_softcapping", "clip_qkv", "parallel_attn", "use_parallel_residual"});
  if (!spec.family.starts_with("gemma4")) {
    refuse_if_set(config, {"final_logit_softcapping", "use_bidirectional_attention"});
  }
  require_number(config, "logit_scale", 1);
  if (spec.family != "granite") refuse_multipliers(config);
  if (spec.family != "gpt_oss") refuse_if_set(config, {"swiglu_limit"});
  check_layer_types(config, spec);
  for (const LayerSpec& layer : spec.layers) {
    if (const auto* attention = std::get_if<AttentionSpec>(&layer.mixer)) {
      check_attention(config, *attention);
    }
  }
  check_positions(config, spec);
  if (spec.has_experts()) check_routing(config);
}

}  // namespace shardlm
