// One function for each model family. Absent keys take the defaults of transformers' config class.
#pragma once

#include "formats/json/json_object.h"
#include "model/spec.h"

namespace shardlm {

ModelSpec read_gemma3(const JsonObject& config);
ModelSpec read_gemma4(const JsonObject& config);
ModelSpec read_gemma4_unified(const JsonObject& config);
ModelSpec read_gpt2(const JsonObject& config);
ModelSpec read_gpt_oss(const JsonObject& config);
ModelSpec read_granite(const JsonObject& config);
ModelSpec read_llama(const JsonObject& config);
ModelSpec read_ministral3(const JsonObject& config);
ModelSpec read_mistral(const JsonObject& config);
ModelSpec read_mixtral(const JsonObject& config);
ModelSpec read_olmo2(const JsonObject& config);
ModelSpec read_olmo3(const JsonObject& config);
ModelSpec read_phi3(const JsonObject& config);
ModelSpec read_qwen2(const JsonObject& config);
ModelSpec read_qwen2_moe(const JsonObject& config);
ModelSpec read_qwen3(const JsonObject& config);
ModelSpec read_qwen3_moe(const JsonObject& config);
ModelSpec read_qwen3_5(const JsonObject& config);
ModelSpec read_qwen3_5_moe(const JsonObject& config);
ModelSpec read_qwen3_next(const JsonObject& config);
ModelSpec read_qwen4(const JsonObject& config);
ModelSpec read_qwen4_moe(const JsonObject& config);
ModelSpec read_smollm3(const JsonObject& config);

// These add the family's prediction head to a model that was read from this config.
ModelSpec add_qwen3_5_head(const JsonObject& config, ModelSpec spec);
ModelSpec add_qwen3_5_moe_head(const JsonObject& config, ModelSpec spec);
ModelSpec add_qwen3_next_head(const JsonObject& config, ModelSpec spec);

// From the drafter's own config.
ModelSpec add_gemma4_assistant(const JsonObject& outer, ModelSpec model);

}  // namespace shardlm
