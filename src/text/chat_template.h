// A model's chat template: messages to the prompt that transformers would make of them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"

struct BridgeTemplate;

namespace shardlm {

struct ChatMessage {
  std::string role;
  std::string content;
};

// Cheap to copy, and safe to use from several threads.
class ChatTemplate {
 public:
  // Throws InputError if the model has no template, or one that does not compile.
  explicit ChatTemplate(const std::filesystem::path& folder);

  // `messages` is a list of objects with a "role" and a "content": a string, or a list of text
  // parts, which are joined. Other fields reach the template as they are. Throws InputError for
  // messages of another shape, and for those that the template refuses.
  std::string render(const nlohmann::ordered_json& messages, bool add_generation_prompt) const;
  std::string render(std::span<const ChatMessage> messages, bool add_generation_prompt) const;

 private:
  std::shared_ptr<BridgeTemplate> handle_;
  std::shared_ptr<const nlohmann::ordered_json> special_tokens_;
  std::string origin_;
};

// The ids of a conversation. Its special tokens are the template's alone, so a BOS that both the
// template and the tokenizer would add appears once.
template <class Messages>
std::vector<int32_t> encode_chat(const Tokenizer& tokenizer, const ChatTemplate& chat_template,
                                 const Messages& messages, bool add_generation_prompt) {
  return tokenizer.encode(chat_template.render(messages, add_generation_prompt),
                          /*add_special_tokens=*/false);
}

}  // namespace shardlm
