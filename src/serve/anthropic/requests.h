// Reads the bodies of requests. Each reader throws InputError for bytes that are no such request.
#pragma once

#include <string_view>

#include "serve/chat/request.h"

namespace shardlm::serve::anthropic {

struct MessageRequest {
  chat::Request request;
  bool stream = false;
  // If not, a thought goes to the client in its signature alone.
  bool shows_thoughts = true;
};

MessageRequest read_message_request(std::string_view bytes);

// It has a conversation, and no options.
chat::Request read_count_request(std::string_view bytes);

}  // namespace shardlm::serve::anthropic
