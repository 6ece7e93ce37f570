// OpenAI's Chat Completions, Completions, Embeddings and Models, and vLLM's routes for the
// tokenizer.
#pragma once

#include "serve/protocol.h"

namespace shardlm::serve::openai {

Protocol protocol();

}  // namespace shardlm::serve::openai
