// Writes a reply as a response, whole or as a stream of events, and stores it.
#pragma once

#include <memory>
#include <string>

#include "serve/protocol.h"
#include "serve/responses/request.h"

namespace shardlm::serve::responses {

// It takes all of `asked` but the chat request. The store must outlive it.
std::shared_ptr<ReplyWriter> writer_for(ResponseRequest& asked, const std::string& model,
                                        Store& store);

}  // namespace shardlm::serve::responses
