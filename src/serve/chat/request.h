// What is asked of the chat service, in no protocol's terms, and why it may refuse.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "runtime/generation.h"
#include "text/chat/chat_format.h"

namespace shardlm::chat {

struct ReplyOptions : ReplySettings {
  // Of each prompt.
  int64_t choices = 1;
  // Stands in for an unset temperature if the model does not ask to be sampled.
  float default_temperature = 0;
  std::vector<LogitBias> logit_bias;
  // The text of a JSON schema.
  std::optional<std::string> schema;
  // The most tokens that a reply to a conversation may think for.
  std::optional<int64_t> thought_budget;
  // Set if log-probabilities are wanted.
  std::optional<int64_t> top_logprobs;
  // Empty if there is none.
  std::string cache_salt;
};

// Messages and tools, for the model's chat template.
struct Conversation {
  ChatInputs inputs;
  // Keeps alive what the inputs point to, unless the caller does.
  std::shared_ptr<const Json> storage;
  // If not, a thought stays in the reply's text as the model wrote it, and so does a call. A reply
  // whose form hides the markers of a thought is always split.
  bool splits_reply = true;
};

using Prompt = std::variant<std::string, std::vector<int32_t>>;

// Texts or token ids, each to be continued as it is.
struct RawPrompts {
  std::vector<Prompt> prompts;
  bool add_special_tokens = true;
  // Whether a reply starts with its prompt, and with that one's log-probabilities.
  bool echo = false;
};

using Input = std::variant<Conversation, RawPrompts>;

struct Request {
  Input input;
  ReplyOptions options;
  // Empty if it names none.
  std::string model;
};

enum class ErrorKind : uint8_t {
  other,
  missing_field,
  invalid_type,
  invalid_value,
  unsupported,
  context_too_short,
  unknown_model,
  no_chat_template,
};

class Error : public InputError {
 public:
  explicit Error(const std::string& message, ErrorKind kind = ErrorKind::other,
                 std::string field = {})
      : InputError(message), kind_(kind), field_(std::move(field)) {}

  ErrorKind kind() const { return kind_; }
  // The one at fault, or empty.
  const std::string& field() const { return field_; }

 private:
  ErrorKind kind_;
  std::string field_;
};

// For a protocol whose clients look for other words.
class PromptTooLong : public Error {
 public:
  PromptTooLong(const Error& error, int64_t least_tokens, int64_t most_tokens)
      : Error(error), prompt_tokens(least_tokens), limit(most_tokens) {}

  // A huge prompt is not counted to its end.
  int64_t prompt_tokens;
  int64_t limit;
};

}  // namespace shardlm::chat
