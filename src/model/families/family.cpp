#include "model/families/family.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/model_config.h"
#include "formats/weights/quantization.h"
#include "model/families/builder.h"
#include "model/families/families.h"
#include "model/families/unsupported.h"
#include "model/parameters/checkpoint.h"
#include "model/parameters/ngram_tables.h"

namespace shardlm {
namespace {

struct Family {
  std::string_view model_type;
  ModelSpec (*read)(const JsonObject& config);
  ModelSpec (*add_prediction_head)(const JsonObject& config, ModelSpec spec) = nullptr;
};

constexpr auto families = std::to_array<Family>({
    {"gemma3_text", read_gemma3},
    {"gemma4_text", read_gemma4},
    {"gemma4_unified_text", read_gemma4_unified},
    {"gpt2", read_gpt2},
    {"gpt_oss", read_gpt_oss},
    {"granite", read_granite},
    {"llama", read_llama},
    {"ministral", read_mistral},
    {"ministral3", read_ministral3},
    {"mistral", read_mistral},
    {"mixtral", read_mixtral},
    {"olmo2", read_olmo2},
    {"olmo3", read_olmo3},
    {"phi3", read_phi3},
    {"qwen2", read_qwen2},
    {"qwen2_moe", read_qwen2_moe},
    {"qwen3", read_qwen3},
    {"qwen3_5_moe_text", read_qwen3_5_moe, add_qwen3_5_moe_head},
    {"qwen3_5_text", read_qwen3_5, add_qwen3_5_head},
    {"qwen3_moe", read_qwen3_moe},
    {"qwen3_next", read_qwen3_next, add_qwen3_next_head},
    {"qwen4_exp_text", read_qwen4_moe},
    {"qwen4_moe_text", read_qwen4_moe},
    {"qwen4_text", read_qwen4},
    {"smollm3", read_smollm3},
});

// Their tuned copies have gathered too many stray keys for a name to tell anything.
constexpr auto settled_families = std::to_array<std::string_view>(
    {"gemma3_text", "gpt2", "llama", "ministral", "mistral", "qwen2", "qwen3", "qwen3_5_moe_text",
     "qwen3_5_text", "qwen3_moe"});

bool is_assistants(const JsonObject& config) {
  const auto model_type = config.find<std::string>("model_type");
  return model_type == "gemma4_assistant" || model_type == "gemma4_unified_assistant";
}

const Family& find_family(const JsonObject& config) {
  if (is_assistants(config)) {
    config.refuse("model_type", "that only drafts. Give it as --draft, beside its Gemma 4");
  }
  const std::string model_type = config.find<std::string>("model_type").value_or("");
  std::string known;
  for (const Family& family : families) {
    if (family.model_type == model_type) return family;
    for (const std::string_view name : {multimodal_type_of(family.model_type), family.model_type}) {
      if (!name.empty()) known += fmt::format("{}{}", known.empty() ? "" : ", ", name);
    }
  }
  config.refuse("model_type", fmt::format("the supported families are {}", known));
}

// A base model (LlamaModel) counts: if its embedding is tied, it has all that a head needs.
bool predicts_next_token(std::string architecture, std::string_view model_type) {
  const auto lower = [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); };
  std::ranges::transform(architecture, architecture.begin(), lower);
  std::erase(architecture, '_');
  std::string stem(model_type);
  std::erase(stem, '_');
  if (stem.ends_with("text")) {
    stem.erase(stem.rfind("text"));
    // A text model that was taken out of a multimodal one may still have that one's name.
    if (architecture == stem + "forconditionalgeneration") return true;
  }
  return architecture.ends_with("forcausallm") || architecture.ends_with("lmheadmodel") ||
         architecture.ends_with("doubleheadsmodel") || architecture == stem + "model" ||
         architecture == stem + "textmodel";
}

// Keys that mean the same in every family.
void refuse_unsupported(const JsonObject& config, std::string_view model_type) {
  if (model_type != "gpt_oss" || !has_mxfp4_experts(config)) read_fp8_block(config);
  for (const std::string_view key :
       {"add_cross_attention", "attention_chunk_size", "is_encoder_decoder", "per_layer_config",
        "transformers_weights"}) {
    if (key == "per_layer_config" && model_type.starts_with("gemma4")) continue;
    if (config.is_set(key)) config.refuse(key, "that is not supported");
  }

  constexpr std::string_view only_causal = "only causal language models are supported";
  if (!config.find<bool>("is_causal").value_or(true)) config.refuse("is_causal", only_causal);
  if (config.is_set("architectures")) {
    const auto is_causal = [&](const std::string& name) {
      return predicts_next_token(name, model_type);
    };
    if (std::ranges::none_of(config.get<std::vector<std::string>>("architectures"), is_causal)) {
      config.refuse("architectures", only_causal);
    }
  }
}

// Only a hint: each tensor's own type decides how it is read.
std::optional<DType> read_stored_dtype(const JsonObject& config) {
  const auto name = config.find<std::string>(config.has("dtype") ? "dtype" : "torch_dtype");
  if (name == "float32") return DType::f32;
  if (name == "float16") return DType::f16;
  if (name == "bfloat16") return DType::bf16;
  // Such checkpoints name no type, and have all but their experts in this one.
  if (has_mxfp4_experts(config)) return DType::bf16;
  return std::nullopt;
}

// Only calibration uses it, so a value that names no token is not an error.
std::optional<int32_t> read_bos_id(const JsonObject& config, int64_t vocabulary) {
  if (config.is_list("bos_token_id")) return std::nullopt;
  const auto id = config.find<int64_t>("bos_token_id");
  if (!id || !Range{0, vocabulary}.contains(*id)) return std::nullopt;
  return static_cast<int32_t>(*id);
}

}  // namespace

ModelSpec read_model_spec(const std::filesystem::path& folder) {
  std::set<std::string> read_keys;
  const JsonObject config = read_text_config(folder).noting(read_keys);
  const Family& family = find_family(config);
  refuse_unsupported(config, family.model_type);

  ModelSpec spec = family.read(config);
  spec.family = family.model_type;
  refuse_unimplemented_keys(config, spec);
  if (std::ranges::count(settled_families, family.model_type) == 0) {
    refuse_unknown_keys(config, read_keys);
  }
  spec.bos_id = read_bos_id(config, spec.vocabulary);
  if (spec.has_experts() && config.find<bool>("output_router_logits").value_or(false)) {
    spec.balancing_coefficient =
        config.find<double>("router_aux_loss_coef", {0, 1e6}).value_or(0.001);
  }
  const StoredEmbedding stored = inspect_embedding(folder, spec);
  spec.stored_dtype = stored.dtype ? stored.dtype : read_stored_dtype(config);
  measure_ngram_tables(folder, spec);
  if (stored.has_distinct_head) spec.head = add_head(spec, /*tied=*/false);
  return spec;
}

ModelSpec add_prediction_head(const std::filesystem::path& folder, ModelSpec spec) {
  const JsonObject config = read_text_config(folder);
  const auto add = find_family(config).add_prediction_head;
  return add == nullptr ? spec : add(config, std::move(spec));
}

bool is_assistant(const std::filesystem::path& folder) {
  return is_assistants(read_text_config(folder));
}

ModelSpec vet_model_or_assistant(const std::filesystem::path& folder) {
  return is_assistant(folder) ? ModelSpec{} : read_model_spec(folder);
}

ModelSpec add_assistant(const std::filesystem::path& folder, ModelSpec spec) {
  return add_gemma4_assistant(read_text_config(folder), std::move(spec));
}

}  // namespace shardlm
