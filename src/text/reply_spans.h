// Finds the assistant's replies in a conversation that a chat template has rendered.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "base/integers.h"
#include "formats/data_row.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace shardlm {

// The bytes of `text`, the rendered row, that a model would write: for each reply, from the end of
// the generation prompt through the end-of-turn token. The template's {% generation %} blocks
// decide if it has any. Replies that start after `limit` may be left out. Throws InputError where a
// template leaves it unclear.
std::vector<Range> find_reply_spans(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                    const ChatRow& row, std::string_view text, size_t limit);

}  // namespace shardlm
