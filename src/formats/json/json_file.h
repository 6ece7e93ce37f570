// Reads text and JSON as people save them, with errors that say where the fault is.
#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace shardlm {

// Objects keep their keys in the order of the text.
using Json = nlohmann::ordered_json;

// Code that walks a value recurses, so deeper text is refused.
constexpr int max_json_depth = 128;

enum class DuplicateKeys { last_wins, refuse };

// Whether its folder lists it. A broken link counts: it is a damaged file, and reading it says so.
bool has_entry(const std::filesystem::path& path);

// The file's bytes without a UTF-8 byte order mark. Pipes work too. Throws InputError if it is
// missing, unreadable, a folder, UTF-16 or larger than 1 GiB.
std::string read_text_file(const std::filesystem::path& path);

// Throws InputError with the line and column. `where` names the text's origin in that message.
Json parse_json(std::string_view text, std::string_view where,
                DuplicateKeys duplicates = DuplicateKeys::last_wins);

Json read_json_file(const std::filesystem::path& path);

}  // namespace shardlm
