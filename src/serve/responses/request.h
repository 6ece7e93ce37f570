// Reads a request of the Responses API.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>

#include "serve/chat/request.h"
#include "serve/responses/store.h"
#include "serve/responses/tools.h"

namespace shardlm::serve::responses {

// How a reply becomes items.
struct OutputForm {
  ToolTable tools;
  // Whether a thought is given as its own summary, the only part that some clients show.
  bool thought_is_summary = false;
  bool has_encrypted_content = false;
};

struct ResponseRequest {
  chat::Request request;
  bool stream = false;
  OutputForm form;
  // The fields that a response repeats.
  Json settings;
  // All items so far, if the response is to be stored.
  std::optional<Json> conversation;
};

// Throws InputError, usually a chat::Error. `store` has what the request refers to.
ResponseRequest read_request(std::string_view bytes, Store& store);

}  // namespace shardlm::serve::responses
