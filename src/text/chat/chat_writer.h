// Writes a conversation out in a model's chat template, so that its text stays text.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>

#include "text/chat/chat_template.h"
#include "text/chat/control_tokens.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// Cheap to copy, and safe to use from several threads.
class ChatWriter {
 public:
  // Finds out what the template takes, by rendering samples.
  ChatWriter(const Tokenizer& tokenizer, ChatTemplate chat_template);

  // To be encoded without added special tokens, so that a BOS which both the template and the
  // tokenizer would add appears once. A system message that the template would leave out goes in
  // the user's turn. Throws InputError.
  GuardedText write(const nlohmann::ordered_json& messages,
                    bool add_generation_prompt = true) const;
  GuardedText write(std::span<const ChatMessage> messages) const;

  // Checks messages, and gives their roles, content, reasoning and calls the form that the template
  // reads.
  nlohmann::ordered_json fit(const nlohmann::ordered_json& messages) const;

  const ChatTemplate& chat_template() const { return template_; }
  const ControlTokens& controls() const { return controls_; }

 private:
  std::string fit_role(const std::string& role, size_t index) const;
  void fit_reasoning(nlohmann::ordered_json& message) const;
  void fit_arguments(nlohmann::ordered_json& call) const;
  bool shows_system_messages(nlohmann::ordered_json messages, bool add_generation_prompt) const;

  ChatTemplate template_;
  ControlTokens controls_;
  // Empty if it reads none.
  std::string_view reasoning_field_;
  bool takes_arguments_as_text_;
};

}  // namespace shardlm
