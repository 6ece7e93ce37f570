// Gathers one of a request's replies, and writes it as an item of "choices".
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/json_file.h"
#include "infer/request.h"
#include "text/reply/reply_form.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm::openai {

class ChoiceWriter {
 public:
  virtual ~ChoiceWriter() = default;

  virtual void add_prompt(const std::vector<ScoredToken>& /*scores*/) {}
  virtual void add_token(ScoredToken token, std::string_view text) = 0;
  virtual void finish(const Completion& completion) = 0;

  // For a stream: the choices of the chunks that tell what is new, if anything is.
  virtual std::vector<Json> take_deltas() = 0;
  // Otherwise: all of it, once it has finished.
  virtual Json take_whole() = 0;
};

struct ChoiceSettings {
  size_t index = 0;
  Tokenizer tokenizer;
  std::vector<int32_t> eos_ids;
  bool logprobs = false;
  std::shared_ptr<const ReplyForm> form;
};

std::unique_ptr<ChoiceWriter> make_chat_choice(ChoiceSettings settings);

struct PromptText {
  std::string text;
  int32_t first_id = 0;
  bool echo = false;
};

std::unique_ptr<ChoiceWriter> make_completion_choice(ChoiceSettings settings,
                                                     std::shared_ptr<const PromptText> prompt);

// `prefix`, then that many random letters and digits.
std::string random_id(std::string_view prefix, size_t length = 24);

}  // namespace shardlm::openai
