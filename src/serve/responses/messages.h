// Turns the items of a request's input into the messages that chat templates read.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "serve/field.h"
#include "serve/responses/tools.h"

namespace shardlm::serve::responses {

// Our `encrypted_content` is this and then the thought, which the client is shown anyway.
constexpr std::string_view plain_thought_prefix = "plain:";

// Items of one role that follow each other make one message. That gives a reply back as the model
// wrote it, and some templates insist that the roles take turns.
class MessageBuilder {
 public:
  // It gets the tools that items bring, and must outlive the builder.
  explicit MessageBuilder(ToolTable& tools) : tools_(tools) {}

  void add_text(std::string_view role, const std::string& text);

  // Throws chat::Error. What is not text is refused only in a message that `is_last`. Elsewhere a
  // note takes its place, since a client sends its whole history with every later request.
  void add_item(const Field& item, bool is_last);

  Json take() { return std::move(messages_); }

 private:
  Json& message_of(std::string_view role);
  void add_message(const Field& item, bool is_last);
  void add_call(const Field& item, std::string name, Json arguments);
  void add_result(const Field& call_id, std::string text);

  ToolTable& tools_;
  Json messages_ = Json::array();
};

}  // namespace shardlm::serve::responses
