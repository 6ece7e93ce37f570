// The keys of a GGUF file that only one family has.
#include <cmath>

#include "formats/gguf/config_reader.h"
#include "formats/model_config.h"

namespace shardlm::gguf {

void ConfigReader::read_gpt2() {
  config_.update(
      {{"n_embd", size("embedding_length")},
       {"n_positions", size("context_length")},
       {"n_layer", layers()},
       {"n_head", size("attention.head_count")},
       {"n_inner", size("feed_forward_length")},
       {"layer_norm_epsilon", metadata_.get<double>(own("attention.layer_norm_epsilon"))}});
}

void ConfigReader::read_mixtral() {
  change_type("mixtral", "MixtralForCausalLM");
  config_.update({{"num_local_experts", size("expert_count")},
                  {"num_experts_per_tok", size("expert_used_count")}});
}

void ConfigReader::read_granite() {
  if (const std::string key = own("rope.scaling.finetuned");
      !metadata_.find<bool>(key).value_or(true)) {
    metadata_.refuse(key, "a Granite without rope is not implemented");
  }
  const double scale = number_or("attention.scale", 0);
  config_.update({{"embedding_multiplier", factor_or_one("embedding_scale")},
                  {"residual_multiplier", factor_or_one("residual_scale")},
                  {"logits_scaling", metadata_.get<double>(own("logit_scale"))},
                  {"attention_multiplier",
                   scale != 0 ? scale : 1 / std::sqrt(config_["head_dim"].get<double>())}});
}

void ConfigReader::read_ministral() {
  Json& rope = config_["rope_parameters"];
  rope.update({{"llama_4_scaling_beta", number_or("attention.temperature_scale", 0)},
               {"original_max_position_embeddings", original_context()}});
  if (const double under = number_or("rope.scaling.yarn_log_multiplier", 0); under != 0) {
    rope.update({{"mscale", 1.0}, {"mscale_all_dim", under}});
  }
}

void ConfigReader::read_olmo() {
  if (!metadata_.is_set(own("attention.sliding_window"))) return;
  change_type("olmo3", "Olmo3ForCausalLM");
  read_local_layers(4, metadata_.get<double>(own("rope.freq_base")));
}

void ConfigReader::read_phi() {
  config_.update(
      {{"original_max_position_embeddings", original_context()}, {"pad_token_id", nullptr}});
  if (metadata_.is_set(own("attention.sliding_window"))) {
    config_["sliding_window"] = size("attention.sliding_window");
  }
  if (file_.find(short_factors_name) != nullptr || file_.find(long_factors_name) != nullptr) {
    add_divisors(short_factors_name, long_factors_name, config_["rope_parameters"]);
  }
}

void ConfigReader::read_qwen4() {
  const Json types = config_["layer_types"];
  const auto is_sparse = [&](int64_t layer) { return types[layer] == "full_attention"; };
  constexpr std::string_view ratios_key = "attention.compress_ratios";
  const auto ratios = metadata_.is_list(own(ratios_key))
                          ? metadata_.get<std::vector<int64_t>>(own(ratios_key))
                          : std::vector(types.size(), size(ratios_key));
  if (ratios.size() < types.size()) metadata_.refuse(own(ratios_key), "there are more layers");
  for (int64_t layer = 0; layer < std::ssize(types); ++layer) {
    if (!is_sparse(layer)) continue;
    const int64_t ratio = ratios[layer];
    if (ratio < 1 || config_.value("indexer_compress_ratio", ratio) != ratio) {
      metadata_.refuse(own(ratios_key), "the layers of attention must have one positive ratio");
    }
    config_["indexer_compress_ratio"] = ratio;
  }
  config_.update({{"hc_count", size("hyper_connection.count")},
                  {"hc_lowrank", size("hyper_connection.low_rank")},
                  {"indexer_n_heads", size("attention.indexer.head_count")},
                  {"indexer_kv_heads", 1},
                  {"indexer_head_dim", size("attention.indexer.key_length")},
                  {"indexer_budget", size("attention.indexer.top_k")},
                  {"output_gate_type", "sigmoid"}});
  if (metadata_.is_set(own("ple.layers"))) read_ngrams();
}

// The hash's multipliers have no place in a config, and are read with the table.
void ConfigReader::read_ngrams() {
  const auto numbers = metadata_.get<std::vector<int64_t>>(own("ple.layers"));
  if (numbers.size() != 1 || !Range{0, layers()}.contains(numbers.front())) {
    metadata_.refuse(own("ple.layers"), "it must name one of the layers");
  }
  const TensorEntry* table = file_.find(ngram_table_name);
  if (table == nullptr) {
    throw InputError("{}: lacks {}, which its header calls for", file_.path().string(),
                     ngram_table_name);
  }
  const auto sizes = metadata_.get<std::vector<int64_t>>(own("ple.head_vocab_sizes"));
  if (sizes.empty()) metadata_.refuse(own("ple.head_vocab_sizes"), "each head needs one");
  const int64_t length = metadata_.get<int64_t>(own("ple.ngram_size"), {2, 8});
  const int64_t heads = metadata_.get<int64_t>(own("ple.heads_per_ngram"), {1, 64});
  const int64_t rows = table->shape.front();
  const Json ends = config_["eos_token_id"];
  config_.update(
      {{"ple_layer_ids", {numbers.front() + 1}},
       {"ple_embed_dim", (length - 1) * heads * size("embedding_length_per_layer_input")},
       {"ple_conv_kernel_size", size("ple.conv_kernel")},
       {"ngram_size", length},
       {"heads_per_ngram", heads},
       {"ngram_vocab_size_base", sizes.front()},
       // Whatever the heads add up to is thus padded as in the file.
       {"make_ngram_vocab_size_divisible_by", rows},
       {"split_ngram_parts", rows >= (1 << 20) ? 128 : 1},
       {"eos_token_id", metadata_.get<int64_t>(own("ple.eos_token_id"))}});
  if (!ends.is_null()) set_eos_ids(config_, ends);
}

void ConfigReader::read_gemma() {
  read_local_layers(6, number_or("rope.freq_base_swa", 10000));
  config_["query_pre_attn_scalar"] = gemma_attention_divisor(
      layers(), size("embedding_length"), size("attention.head_count"), config_["head_dim"]);
}

void ConfigReader::read_gpt_oss() {
  constexpr std::string_view pattern = "attention.sliding_window_pattern";
  config_.update({{"num_local_experts", size("expert_count")},
                  {"num_experts_per_tok", size("expert_used_count")},
                  {"intermediate_size", size("expert_feed_forward_length")},
                  {"sliding_window", size("attention.sliding_window")}});
  read_layer_types("sliding_attention", pattern,
                   metadata_.is_list(own(pattern)) ? 1 : size_or(pattern, 2));
  require("rope.freq_base_swa", metadata_.get<double>(own("rope.freq_base")));
}

}  // namespace shardlm::gguf
