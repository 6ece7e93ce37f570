// Anthropic's Messages API.
#pragma once

#include "serve/protocol.h"

namespace shardlm::serve::anthropic {

Protocol protocol();

}  // namespace shardlm::serve::anthropic
