// The tokens at which a model's texts and replies end.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "formats/generation_config.h"
#include "text/tokenizer.h"

namespace shardlm {

// The id of the tokenizer's eos_token, if it has one.
std::optional<int32_t> find_tokenizer_eos(const std::filesystem::path& folder,
                                          const Tokenizer& tokenizer);

// The folder's generation config. With no generation_config.json, the tokenizer's eos_token ends a
// reply too: small Qwen3.5 models name the end of a turn nowhere else.
GenerationConfig read_reply_defaults(const std::filesystem::path& folder,
                                     const std::optional<Tokenizer>& tokenizer);

}  // namespace shardlm
