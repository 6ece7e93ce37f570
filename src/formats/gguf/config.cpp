#include "formats/gguf/config.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "formats/gguf/blocks.h"
#include "formats/gguf/config_reader.h"
#include "formats/model_config.h"

namespace shardlm::gguf {
namespace {

// llama.cpp runs Mistral and Mixtral as Llama, with no sliding window. A type is written as the
// first architecture that has it.
constexpr auto architectures = std::to_array<Architecture>({
    {"gemma3", "gemma3_text", "Gemma3ForCausalLM"},
    {"gemma4", "gemma4_text", "Gemma4ForCausalLM"},
    {"gpt-oss", "gpt_oss", "GptOssForCausalLM"},
    {"gpt2", "gpt2", "GPT2LMHeadModel"},
    {"granite", "granite", "GraniteForCausalLM"},
    {"llama", "llama", "LlamaForCausalLM"},
    {"mistral3", "ministral3", "Ministral3ForCausalLM"},
    {"olmo2", "olmo2", "Olmo2ForCausalLM"},
    {"phi3", "phi3", "Phi3ForCausalLM"},
    {"qwen2", "qwen2", "Qwen2ForCausalLM"},
    {"qwen2moe", "qwen2_moe", "Qwen2MoeForCausalLM"},
    {"qwen3", "qwen3", "Qwen3ForCausalLM"},
    {"qwen35", "qwen3_5_text", "Qwen3_5ForCausalLM"},
    {"qwen35moe", "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"},
    {"qwen3moe", "qwen3_moe", "Qwen3MoeForCausalLM"},
    {"qwen3next", "qwen3_next", "Qwen3NextForCausalLM"},
    {"qwen3vl", "qwen3", "Qwen3ForCausalLM"},
    {"qwen3vlmoe", "qwen3_moe", "Qwen3MoeForCausalLM"},
    {"qwen4exp", "qwen4_exp_text", "Qwen4ExpForCausalLM"},
    {"smollm3", "smollm3", "SmolLM3ForCausalLM"},
});

const Architecture& find_architecture(const JsonObject& metadata) {
  const auto kind = metadata.find<std::string>("general.type").value_or("model");
  if (kind != "model") metadata.refuse("general.type", "only a language model can be run");
  const auto name = metadata.get<std::string>("general.architecture");
  const auto* found = std::ranges::find(architectures, name, &Architecture::name);
  if (found != architectures.end()) return *found;
  std::vector<std::string_view> known(architectures.size());
  std::ranges::transform(architectures, known.begin(), &Architecture::name);
  metadata.refuse("general.architecture",
                  fmt::format("the supported ones are {}", fmt::join(known, ", ")));
}

}  // namespace

ConfigReader::ConfigReader(const ModelFile& file)
    : file_(file), metadata_(file.metadata()), architecture_(find_architecture(metadata_)) {}

int64_t ConfigReader::layers() const {
  const int64_t blocks = metadata_.get<int64_t>(own("block_count"), {1, 4096});
  return blocks - metadata_.find<int64_t>(own("nextn_predict_layers"), {0, blocks - 1}).value_or(0);
}

Json ConfigReader::read() {
  refuse_ollamas_layout();
  refuse_unimplemented();
  read_outer();
  const std::string_view name = architecture_.name;
  if (name == "gpt2") {
    read_gpt2();
    return config_;
  }
  if (name == "gemma4") {
    read_gemma4();
    return config_;
  }
  read_llama_like();
  if (has_experts()) read_experts();
  if (is_hybrid()) read_recurrent_layers();
  if (name == "llama" && metadata_.is_set(own("expert_count"))) read_mixtral();
  if (name == "granite") read_granite();
  if (name == "mistral3") read_ministral();
  if (name == "olmo2") read_olmo();
  if (name == "phi3") read_phi();
  if (name == "qwen4exp") read_qwen4();
  if (name == "smollm3") config_["pad_token_id"] = nullptr;
  if (name == "gemma3") read_gemma();
  if (name == "gpt-oss") read_gpt_oss();
  return config_;
}

// For some families Ollama has a converter of its own, whose files leave out settings that it
// knows by itself.
void ConfigReader::refuse_ollamas_layout() const {
  const auto is_ollamas = [&](const auto& named) {
    if (!tower_of(file_, named.first).empty()) return false;
    return named.first.starts_with("v.") || named.first.starts_with("mtp.");
  };
  if (metadata_.has(own("rope.global.freq_base")) ||
      std::ranges::any_of(file_.tensors(), is_ollamas)) {
    throw InputError(
        "{}: has Ollama's own layout for this family, which is not supported; use a file that "
        "llama.cpp's converter made, as those on the hub are",
        file_.path().string());
  }
}

void ConfigReader::refuse_unimplemented() const {
  for (const std::string& key : file_.header().keys()) {
    if (key.starts_with("prism."))
      metadata_.fail(key, "marks rotated weights, which are not supported");
  }
  if (!metadata_.find<bool>(own("attention.causal")).value_or(true)) {
    metadata_.refuse(own("attention.causal"), "only causal language models are supported");
  }
  for (const std::string_view key :
       {"attention.clamp_kqv", "attention.max_alibi_bias", "attn_logit_softcapping"}) {
    require(key, 0);
  }
  const auto require_no_factor = [&](std::string_view key) {
    if (metadata_.is_set(own(key))) require(key, 1);
  };
  const std::string_view name = architecture_.name;
  require_no_factor("expert_weights_scale");
  if (name != "gemma4") require("final_logit_softcapping", 0);
  if (name != "granite") {
    require("attention.scale", 0);
    std::ranges::for_each(std::array{"embedding_scale", "logit_scale", "residual_scale"},
                          require_no_factor);
  }
  if (name != "mistral3") require("rope.scaling.yarn_log_multiplier", 0);
  if (name != "phi3" || file_.find(long_factors_name) == nullptr) {
    require_no_factor("rope.scaling.attn_factor");
  }
  if (!has_experts() && name != "llama" && name != "gpt-oss" && name != "gemma4") {
    require("expert_count", 0);
  }
}

void ConfigReader::read_outer() {
  const TensorEntry* embedding = file_.find("token_embd.weight");
  if (embedding == nullptr) {
    throw InputError("{}: has no token_embd.weight, so it is not a whole model",
                     file_.path().string());
  }
  const std::optional<DType> element = traits_of(embedding->type).element;
  config_ = {{"architectures", {architecture_.model_class}},
             {"model_type", architecture_.model_type},
             {"dtype", element.value_or(DType::bf16) == DType::bf16 ? "bfloat16" : "float32"},
             {"vocab_size", embedding->shape.front()},
             {"tie_word_embeddings", file_.find("output.weight") == nullptr}};
  const auto is_quantized = [](const auto& named) { return !traits_of(named.second.type).element; };
  if (std::ranges::any_of(file_.tensors(), is_quantized)) config_[from_quantized_key] = true;
  for (const auto& [key, name] : {std::pair{"bos_token_id", "bos"}, {"eos_token_id", "eos"}}) {
    const auto id = metadata_.find<int64_t>(fmt::format("tokenizer.ggml.{}_token_id", name));
    config_[key] = id && *id < embedding->shape.front() ? Json(*id) : Json();
  }
}

bool ConfigReader::has_tensor(std::string_view ending) const {
  return std::ranges::any_of(file_.tensors(),
                             [&](const auto& named) { return named.first.ends_with(ending); });
}

// Returns the size of a head.
int64_t ConfigReader::read_shared_sizes() {
  const int64_t hidden = size("embedding_length");
  const int64_t heads = size("attention.head_count");
  const int64_t head_dim = size_or("attention.key_length", hidden / heads);
  require("attention.value_length", static_cast<double>(head_dim));
  config_.update(
      {{"hidden_size", hidden},
       {"max_position_embeddings", size("context_length")},
       {"num_hidden_layers", layers()},
       {"num_attention_heads", heads},
       {"head_dim", head_dim},
       {"rms_norm_eps", metadata_.get<double>(own("attention.layer_norm_rms_epsilon"))}});
  return head_dim;
}

void ConfigReader::read_llama_like() {
  const int64_t head_dim = read_shared_sizes();
  config_["num_key_value_heads"] = size_or("attention.head_count_kv", size("attention.head_count"));
  config_["rope_parameters"] = read_rope(head_dim);
  // Of Llama 3's scaling, a file keeps only what divides each frequency. LongRoPE can say that.
  if (file_.find(rope_divisors_name) != nullptr) {
    add_divisors(rope_divisors_name, rope_divisors_name, config_["rope_parameters"]);
  }
  if (!has_experts()) {
    config_["intermediate_size"] = size("feed_forward_length");
  }
  if (has_tensor(".attn_output.bias")) config_["attention_bias"] = true;
  if (has_tensor(".ffn_down.bias")) config_["mlp_bias"] = true;
}

void ConfigReader::read_experts() {
  const std::string_view name = architecture_.name;
  const int64_t chosen = size("expert_used_count");
  // The first files of Qwen2-MoE have only the one width.
  const auto width = [&](std::string_view key, int64_t parts) {
    const bool is_implied = name == "qwen2moe" && !metadata_.has(own(key));
    return is_implied ? size("feed_forward_length") / parts : size(key);
  };
  config_.update({{"num_experts", size("expert_count")},
                  {"num_experts_per_tok", chosen},
                  {"moe_intermediate_size", width("expert_feed_forward_length", chosen)},
                  {"norm_topk_prob", name != "qwen2moe"}});
  if (is_hybrid() || name == "qwen2moe") {
    config_["shared_expert_intermediate_size"] = width("expert_shared_feed_forward_length", 1);
  }
  if (name == "qwen2moe") config_["qkv_bias"] = has_tensor(".attn_q.bias");
}

// By a flag for each layer, or else all but each `interval`th.
void ConfigReader::read_layer_types(std::string_view type, std::string_view key, int64_t interval) {
  std::vector<int64_t> flags;
  if (metadata_.is_list(own(key))) {
    flags = metadata_.get<std::vector<int64_t>>(own(key));
    if (std::ssize(flags) < layers()) metadata_.refuse(own(key), "there are more layers");
  }
  Json& types = config_["layer_types"];
  for (int64_t layer = 0, count = layers(); layer < count; ++layer) {
    const bool has_type = flags.empty() ? (layer + 1) % interval != 0 : flags[layer] != 0;
    types.push_back(has_type ? type : "full_attention");
  }
}

void ConfigReader::read_recurrent_layers() {
  const int64_t value_heads = size("ssm.time_step_rank");
  config_.update({{"linear_conv_kernel_dim", size("ssm.conv_kernel")},
                  {"linear_key_head_dim", size("ssm.state_size")},
                  {"linear_num_key_heads", size("ssm.group_count")},
                  {"linear_num_value_heads", value_heads},
                  {"linear_value_head_dim", size("ssm.inner_size") / value_heads}});
  read_layer_types("linear_attention", "attention.recurrent_layers",
                   size_or("full_attention_interval", 4));
  // The converter takes Qwen3-Next's largest fused tensor apart, which leaves a Qwen3.5.
  if (architecture_.name == "qwen3next" && !has_tensor(".ssm_in.weight")) {
    change_type("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM");
  }
}

void ConfigReader::read_local_layers(int64_t usual_interval, double local_theta) {
  constexpr std::string_view pattern = "attention.sliding_window_pattern";
  int64_t interval = 1;
  if (metadata_.is_set(own("attention.sliding_window"))) {
    config_["sliding_window"] = size("attention.sliding_window");
    interval = metadata_.is_list(own(pattern)) ? 1 : size_or(pattern, usual_interval);
  }
  read_layer_types("sliding_attention", pattern, interval);
  const Json local{{"rope_type", "default"}, {"rope_theta", local_theta}};
  config_["rope_parameters"] =
      Json{{"full_attention", config_["rope_parameters"]}, {"sliding_attention", local}};
}

Json read_config(const ModelFile& file) {
  return ConfigReader(file).read();
}

std::string_view architecture_of(std::string_view model_type) {
  if (model_type == "olmo3") return "olmo2";
  if (model_type == "qwen4_moe_text") return "qwen4exp";
  if (model_type == "gemma4_unified_text") return "gemma4";
  const auto* found = std::ranges::find(architectures, model_type, &Architecture::model_type);
  if (found != architectures.end()) return found->name;
  if (model_type == "ministral" || model_type == "mistral" || model_type == "mixtral") {
    return "llama";
  }
  throw InputError("GGUF files of the family {} are not supported", model_type);
}

bool has_prediction_head(const ModelFile& file) {
  return file.find(fmt::format("blk.{}.nextn.eh_proj.weight", ConfigReader(file).layers())) !=
         nullptr;
}

std::string_view tower_of(const ModelFile& file, std::string_view tensor) {
  if (file.metadata().find<std::string>("general.architecture") != "gemma4") return "";
  if (tensor.starts_with("a.")) return "audio tower";
  if (tensor.starts_with("mm.a.")) return "audio projector";
  if (tensor.starts_with("mm.")) return "vision projector";
  return tensor.starts_with("v.") || tensor.starts_with("model.vision_tower.") ? "vision tower"
                                                                               : "";
}

int64_t gemma_attention_divisor(int64_t layers, int64_t hidden, int64_t heads, int64_t head_dim) {
  // Only the 27B model differs, and llama.cpp knows it by its depth.
  return layers == 62 ? hidden / heads : head_dim;
}

}  // namespace shardlm::gguf
