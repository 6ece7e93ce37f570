// The fields of OpenAI's and other servers' APIs that would change a reply, and that we lack.
#pragma once

#include "serve/openai/field.h"
#include "serve/openai/requests.h"

namespace shardlm::openai {

// Throws RequestError for the first such field, unless its value is one that changes nothing.
void refuse_unsupported(const Field& body, Route route);

// Only those that would change how `messages` are rendered.
void refuse_unsupported_rendering(const Field& body);

}  // namespace shardlm::openai
