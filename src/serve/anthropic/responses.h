// Writes replies and errors in Anthropic's shapes.
#pragma once

#include <memory>
#include <string>

#include "serve/anthropic/requests.h"
#include "serve/protocol.h"

namespace shardlm::serve::anthropic {

std::shared_ptr<ReplyWriter> writer_for(const MessageRequest& asked, std::string model);

Json error_body(int status, const chat::Error& error);

}  // namespace shardlm::serve::anthropic
