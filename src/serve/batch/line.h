// Reads what one line of a prompt file asks for. Its settings have the names of
// /v1/chat/completions.
#pragma once

#include <string>
#include <string_view>

#include "serve/chat/request.h"

namespace shardlm::batch {

// What holds for every line that does not say otherwise.
struct Defaults {
  ReplySettings reply;
  // Whether a text is a user's message.
  bool is_chat = false;
};

// Its input is a conversation, or one raw prompt.
chat::Request request_for_prompt(chat::Prompt prompt, const Defaults& defaults);

// Likewise. Throws InputError, also for a setting that would not be applied.
chat::Request read_line_request(Json row, const Defaults& defaults);

// The JSON of the row's "id" as `text` spells it, so that no number is rounded. Empty if it has
// none. `row` is what that text was parsed to.
std::string spelled_id(std::string_view text, const Json& row);

}  // namespace shardlm::batch
