// Turns a conversation as OpenAI's clients send it into a prompt, and the form of its reply.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/control_tokens.h"
#include "text/chat/prefill.h"
#include "text/reply/reply_form.h"

namespace shardlm {

// The request's fields of the same names, unchecked. A null pointer or JSON's null is an absent
// one.
struct ChatInputs {
  const nlohmann::ordered_json* messages = nullptr;
  const nlohmann::ordered_json* tools = nullptr;
  const nlohmann::ordered_json* tool_choice = nullptr;
  const nlohmann::ordered_json* chat_template_kwargs = nullptr;
  std::optional<std::string> reasoning_effort;
  bool parallel_tool_calls = true;
  bool add_generation_prompt = true;
  // It overrides add_generation_prompt.
  Continued continue_final_message = Continued::nothing;
  // More tools that may be called, which the messages describe and the template does not get.
  const nlohmann::ordered_json* unlisted_tools = nullptr;
};

struct ChatPrompt {
  // To be encoded without added special tokens, and with `literal`.
  std::string text;
  std::vector<uint32_t> literal;
  // The caller adds the content's schema.
  ReplyForm reply;
};

// Cheap to copy, and safe to use from several threads.
class ChatFormat {
 public:
  // Finds out what the template can take, and how it writes calls, by rendering samples.
  explicit ChatFormat(ChatTemplate chat_template, ControlTokens controls = {});

  // Throws InputError, naming the field, for inputs of the wrong shape and for those that the
  // template refuses. If it has no place for tools, or writes calls in an unknown way, the
  // system message describes them instead.
  ChatPrompt prompt(const ChatInputs& inputs) const;

 private:
  struct Traits;

  ChatTemplate template_;
  ControlTokens controls_;
  std::shared_ptr<const Traits> traits_;
};

}  // namespace shardlm
