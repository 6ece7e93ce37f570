// Writes what a JSON schema asks of a string as a terminal of a grammar, without quotes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/json/json_file.h"

namespace shardlm {

// "{least,most}" for a schema's bounds, each less `fewer`. None unless they are small counts.
std::optional<std::string> repeats(const Json& schema, const char* least_key, const char* most_key,
                                   uint64_t fewer);

// Matches the strings that fit a schema's pattern and lengths, if it can.
std::optional<std::string> text_terminal(const Json& schema);

// With its format too, for a string that is not JSON's, and so out of llguidance's reach.
std::optional<std::string> unescaped_text_terminal(const Json& schema);

}  // namespace shardlm
