// The keys of a Gemma 4's GGUF file, whose sizes differ by layer.
#include <algorithm>

#include "formats/gguf/config_reader.h"

namespace shardlm::gguf {

// Of the layers of the first kind and of the second, from one size or a list with each layer's.
// A kind with no layers has the other's.
template <class IsSecond>
std::array<int64_t, 2> ConfigReader::sizes_of_two_kinds(std::string_view key,
                                                        const IsSecond& is_second) const {
  if (!metadata_.is_list(own(key))) return {size(key), size(key)};
  const auto all = metadata_.get<std::vector<int64_t>>(own(key));
  if (std::ssize(all) != layers()) metadata_.refuse(own(key), "each layer needs one entry");
  std::array<std::optional<int64_t>, 2> sizes;
  for (int64_t layer = 0; layer < std::ssize(all); ++layer) {
    std::optional<int64_t>& of_kind = sizes.at(is_second(layer) ? 1 : 0);
    if (!Range{1, 1 << 30}.contains(all[layer]) || of_kind.value_or(all[layer]) != all[layer]) {
      metadata_.refuse(own(key), "layers of one kind must have one positive size");
    }
    of_kind = all[layer];
  }
  return {sizes[0].value_or(all[0]), sizes[1].value_or(all[0])};
}

void ConfigReader::read_gemma4() {
  const int64_t global_dim = read_shared_sizes();
  const int64_t local_dim = size("attention.key_length_swa");
  require("attention.value_length_swa", static_cast<double>(local_dim));
  require("rope.dimension_count_swa", static_cast<double>(local_dim));
  const int64_t shared =
      metadata_.find<int64_t>(own("attention.shared_kv_layers"), {0, layers() - 1}).value_or(0);
  const double cap = number_or("final_logit_softcapping", 0);
  config_.update({{"head_dim", local_dim},
                  {"num_kv_shared_layers", shared},
                  {"hidden_size_per_layer_input",
                   metadata_.get<int64_t>(own("embedding_length_per_layer_input"))},
                  {"vocab_size_per_layer_input", config_["vocab_size"]},
                  {"final_logit_softcapping", cap != 0 ? Json(cap) : Json()},
                  {"sliding_window", size("attention.sliding_window")},
                  {"rope_parameters", read_proportional_rope(global_dim)}});
  read_local_layers(6, number_or("rope.freq_base_swa", 10000));
  read_gemma4_heads(global_dim);

  constexpr std::string_view width_key = "feed_forward_length";
  const int64_t first_shared = layers() - shared;
  const auto [width, later_width] =
      sizes_of_two_kinds(width_key, [&](int64_t layer) { return layer >= first_shared; });
  if (later_width != width && later_width != 2 * width) {
    metadata_.refuse(own(width_key), "a layer that shares keys may only be twice as wide");
  }
  config_.update({{"intermediate_size", width}, {"use_double_wide_mlp", later_width != width}});
  // llama.cpp goes by the tensors too.
  if (!has_tensor(".ffn_gate_inp.weight")) return;
  config_.update({{"enable_moe_block", true},
                  {"num_experts", size("expert_count")},
                  {"top_k_experts", size("expert_used_count")},
                  {"moe_intermediate_size", size("expert_feed_forward_length")}});
}

void ConfigReader::read_gemma4_heads(int64_t global_dim) {
  const Json types = config_["layer_types"];
  const auto is_global = [&](int64_t layer) { return types[layer] == "full_attention"; };
  const auto [local_heads, global_heads] = sizes_of_two_kinds("attention.head_count_kv", is_global);
  const auto first_global = std::find(types.begin(), types.end(), "full_attention");
  const auto lacks = [&](std::string_view module) {
    return file_.find(fmt::format("blk.{}.{}.weight", first_global - types.begin(), module)) ==
           nullptr;
  };
  const bool values_are_keys = lacks("attn_v") && lacks("attn_qkv");
  config_.update({{"num_key_value_heads", local_heads}, {"attention_k_eq_v", values_are_keys}});
  if (values_are_keys || global_heads == local_heads) {
    config_.update({{"global_head_dim", global_dim}, {"num_global_key_value_heads", global_heads}});
    return;
  }
  // transformers heeds the key above only where the values are the keys.
  for (int64_t layer = 0; layer < std::ssize(types); ++layer) {
    if (!is_global(layer)) continue;
    config_["per_layer_config"][std::to_string(layer)] = {{"head_dim", global_dim},
                                                          {"num_key_value_heads", global_heads}};
  }
}

}  // namespace shardlm::gguf
