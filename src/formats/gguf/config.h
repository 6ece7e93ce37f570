// The config.json that a GGUF file's metadata and tensors stand for.
#pragma once

#include <string_view>

#include "formats/gguf/model_file.h"

namespace shardlm::gguf {

// The tensors that divide a rope's frequencies: Llama's one, and LongRoPE's two.
constexpr std::string_view rope_divisors_name = "rope_freqs.weight";
constexpr std::string_view short_factors_name = "rope_factors_short.weight";
constexpr std::string_view long_factors_name = "rope_factors_long.weight";
constexpr std::string_view ngram_table_name = "per_layer_token_embd.weight";
// Gemma 4 has it for each pair that its rope does not turn.
constexpr float stopping_divisor = 1e30F;

// Set in the config of a quantized file, and so in that of any model that is tuned from one.
constexpr std::string_view from_quantized_key = "shardlm_from_quantized";

// Throws InputError for an architecture that we lack, or a key that would change the result and is
// not implemented.
Json read_config(const ModelFile& file);

// llama.cpp's name for the family with that model_type.
std::string_view architecture_of(std::string_view model_type);

// Whether a multi-token prediction head follows the layers.
bool has_prediction_head(const ModelFile& file);

// Ollama's files of Gemma 4 hold more than the text model. "vision tower" and the like, or "".
std::string_view tower_of(const ModelFile& file, std::string_view tensor);

// Gemma 3's query_pre_attn_scalar, which a file does not state.
int64_t gemma_attention_divisor(int64_t layers, int64_t hidden, int64_t heads, int64_t head_dim);

}  // namespace shardlm::gguf
