// A chat from its first line to its last: the conversation, and the commands that act on it.
#pragma once

#include <optional>
#include <string>

#include "cli/chat/line_reader.h"
#include "cli/chat/responder.h"

namespace shardlm {

// Returns when the input ends. Bad input is told of on a terminal, and thrown from a pipe.
void run_chat_session(LineReader& reader, const Responder& responder,
                      const std::optional<std::string>& system);

}  // namespace shardlm
