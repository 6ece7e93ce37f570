// A conversation on the disk: one row of training data, {"messages": [...]}.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string_view>

#include "formats/json/json_file.h"

namespace shardlm {

// For a name as a person types it, or drops it on a terminal: with "~/", quotes or "\ ".
std::filesystem::path typed_path(std::string_view name);

// Takes any file of which `train` would make one conversation. Throws InputError.
Json load_conversation(const std::filesystem::path& path);

// The file appears whole or not at all. One that is there keeps its permissions, and its links.
// Throws InputError.
void save_conversation(const std::filesystem::path& path, const Json& messages);

// They are equal if the file holds these messages and nothing else. Nothing if to replace it would
// lose nothing. Throws InputError for what is no file.
size_t conversation_digest(const Json& messages);
std::optional<size_t> digest_in_file(const std::filesystem::path& path);

}  // namespace shardlm
