// Reads the bodies of requests. Each reader depends on nothing but the bytes that it is given, and
// throws InputError for those that are no such request.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "serve/chat/request.h"

namespace shardlm::serve::openai {

struct ReplyRequest {
  chat::Request request;
  bool stream = false;
  bool stream_usage = false;
  bool stream_progress = false;
};

// In these two, `model` is empty if it names none.
struct TokenizeRequest {
  std::string model;
  std::variant<std::string, chat::Conversation> input;
  bool add_special_tokens = true;
};

struct DetokenizeRequest {
  std::string model;
  std::vector<int32_t> tokens;
};

ReplyRequest read_chat_request(std::string_view bytes);
ReplyRequest read_completion_request(std::string_view bytes);
TokenizeRequest read_tokenize_request(std::string_view bytes);
DetokenizeRequest read_detokenize_request(std::string_view bytes);

}  // namespace shardlm::serve::openai
