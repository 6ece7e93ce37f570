// The parsers of users' bytes, each behind one function.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

namespace chat {
struct Request;
}

struct FuzzTarget {
  // Inputs that it takes.
  std::vector<std::string> seeds;
  // May throw InputError, and nothing else.
  std::function<void(std::string_view)> read;
};

void read_every_row(const std::filesystem::path& path);

// Takes a request with a conversation as far as its prompt's text and the grammar of its reply.
std::function<void(const chat::Request&)> conversation_follower();

FuzzTarget safetensors_target();
FuzzTarget gguf_target();
FuzzTarget configs_target();
FuzzTarget embedding_recipes_target();
FuzzTarget data_sets_target();
FuzzTarget packed_data_target();
FuzzTarget prompt_files_target();
FuzzTarget checkpoints_target();
FuzzTarget messages_target();
FuzzTarget requests_target();
FuzzTarget responses_target();

}  // namespace shardlm
