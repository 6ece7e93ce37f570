// The tokens at which a model's texts and replies end.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "formats/generation_config.h"
#include "text/text_files.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// The id of the tokenizer's eos_token, if it has one.
std::optional<int32_t> find_tokenizer_eos(const std::filesystem::path& folder,
                                          const Tokenizer& tokenizer);

struct ReplyDefaults : GenerationConfig {
  // What the chat template ends a reply with, if that is text and no token. It counts as an EOS,
  // so a caller's own stop strings do not replace it.
  std::optional<std::string> end_of_turn;
};

// The generation config. A reply also ends at the tokenizer's eos_token and at the template's end
// of turn: a tuned model has learned those, while its config is often still that of its base.
ReplyDefaults read_reply_defaults(const TextFiles& files,
                                  const std::optional<Tokenizer>& tokenizer);

}  // namespace shardlm
