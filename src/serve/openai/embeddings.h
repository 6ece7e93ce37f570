// OpenAI's Embeddings, for a decoder that was trained to embed.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "serve/protocol.h"

namespace shardlm::serve::openai {

struct EmbeddingRequest {
  std::string model;
  std::vector<chat::Prompt> inputs;
  std::optional<int64_t> dimensions;
  bool wants_base64 = false;
  std::string cache_salt;
};

// Throws InputError for bytes that are no such request.
EmbeddingRequest read_embedding_request(std::string_view bytes);

void answer_embeddings(const RouteCall& call);

}  // namespace shardlm::serve::openai
