// Templates skip what they have no place for, without a word. These checks notice.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "text/chat/chat_template.h"

namespace shardlm {

// A reply's reasoning, from its field or from the start of its content.
std::string_view reasoning_of(const nlohmann::ordered_json& reply);

// For the reply `messages[index]`. `prompt` is what the template writes before it, and `turn` what
// it writes of it. Each `require` throws InputError.
class TemplateCheck {
 public:
  TemplateCheck(const ChatTemplate& chat_template, const nlohmann::ordered_json& messages,
                const nlohmann::ordered_json* tools, size_t index)
      : template_(chat_template), messages_(messages), tools_(tools), index_(index) {}

  void require_tools(std::string_view prompt) const;
  // The system prompt, and the messages from `first` on that are no replies.
  void require_context(size_t first, std::string_view prompt) const;
  void require_content_and_calls(std::string_view turn) const;
  bool shows_reasoning(std::string_view turn) const;
  [[noreturn]] void refuse_reasoning() const;

 private:
  bool shows_calls() const;
  // `part` is a view of that field's string.
  bool shows(size_t message, std::string_view field, std::string_view part) const;

  const ChatTemplate& template_;
  const nlohmann::ordered_json& messages_;
  const nlohmann::ordered_json* tools_;
  size_t index_;
};

}  // namespace shardlm
