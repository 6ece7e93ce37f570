// Where generate's prompts come from: a flag, a file or standard input.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/model_flags.h"
#include "text/chat/control_tokens.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// Throws InputError, without encoding it, for a text that cannot fit the context.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, const GuardedText& prompt,
                                   bool add_special_tokens, int64_t context);

struct PromptFlags {
  std::optional<std::string> text;
  std::vector<int32_t> ids;
  std::optional<std::string> file;
  bool chat = false;

  void add_to(Flags& flags);

  // Throws InputError if the flags conflict.
  void check() const;

  // Each is checked against the model. Text needs the tokenizer.
  std::vector<std::vector<int32_t>> read(const OpenedModel& model,
                                         const std::optional<Tokenizer>& tokenizer) const;
};

}  // namespace shardlm
