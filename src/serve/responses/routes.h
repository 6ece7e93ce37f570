// OpenAI's Responses API.
#pragma once

#include "serve/protocol.h"

namespace shardlm::serve::responses {

Protocol protocol();

}  // namespace shardlm::serve::responses
