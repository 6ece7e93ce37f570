// Finds the assistant's replies in what a chat template makes of a conversation.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "base/integers.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

struct LearnedText {
  std::string text;
  // The bytes that a model would write, in order.
  std::vector<Range> spans;
};

// Texts in which each reply stands, as a model would write it, after the prompt that inference
// would give. That is just `whole`, the rendered conversation, unless the template rewrites earlier
// turns. A reply runs from the end of the generation prompt through the end-of-turn token, or
// through the template's {% generation %} blocks if it has any. Replies that start after `limit`
// bytes may be left out. `missing_end` ends a reply after which the template writes only white
// space. Throws InputError where a template leaves something out, or unclear.
std::vector<LearnedText> lay_out_replies(const ChatTemplate& chat_template,
                                         const Tokenizer& tokenizer,
                                         const nlohmann::ordered_json& messages,
                                         const nlohmann::ordered_json* tools,
                                         const std::string& whole, size_t limit,
                                         std::string_view missing_end);

}  // namespace shardlm
