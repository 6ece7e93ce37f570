// Keeps text from becoming markup: what a user, a tool or a document wrote may spell a token that
// starts a turn or a call, and must still be read as text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

struct GuardedText {
  std::string text;
  // For Tokenizer::encode: a character of each spelling that is someone's text.
  std::vector<uint32_t> literal;
};

// A model's special tokens, and those of its other added tokens that are markup, such as Qwen's
// <tool_call>. Cheap to copy, and safe to use from several threads.
class ControlTokens {
 public:
  // None at all.
  ControlTokens();
  // The template may be null.
  ControlTokens(const Tokenizer& tokenizer, const ChatTemplate* chat_template);

  // The text that `render` makes of a template's variables, an object with "messages" and perhaps
  // more. A variable of nothing but control tokens is markup, as eos_token is. All other strings
  // are text, but for the markers of a reply, such as </think>, in an assistant's content. If some
  // spell a control token, `render` is called with disguised copies, and several times.
  using Render = std::function<std::string(const nlohmann::ordered_json& variables)>;
  GuardedText guard(const nlohmann::ordered_json& variables, const Render& render) const;

  // `literal` for a text that has no markup, but for the markers of a reply from `reply_begin` on.
  std::vector<uint32_t> find_in(std::string_view text,
                                size_t reply_begin = std::string_view::npos) const;

  bool is_at_start_of(std::string_view text) const;

 private:
  class Spellings;
  class Disguiser;

  std::shared_ptr<const Spellings> spellings_;
};

}  // namespace shardlm
