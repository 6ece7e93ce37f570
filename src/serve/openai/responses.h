// Writes a reply's events as OpenAI's JSON, whole or streamed, and errors too.
#pragma once

#include <memory>

#include "serve/openai/requests.h"
#include "serve/protocol.h"

namespace shardlm::serve::openai {

std::shared_ptr<ReplyWriter> writer_for(const ReplyRequest& asked, std::string model,
                                        Tokenizer tokenizer);

Json error_body(int status, const chat::Error& error);

}  // namespace shardlm::serve::openai
