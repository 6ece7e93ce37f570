// Reads a message as data sets and logs save it.
#pragma once

#include <array>
#include <string>
#include <string_view>

#include "formats/data/columns.h"
#include "formats/json/json_file.h"

namespace shardlm {

// The names under which logs keep a reply's reasoning, and templates look for it.
constexpr std::array<std::string_view, 3> reasoning_fields{"reasoning_content", "reasoning",
                                                           "thinking"};

// In lower case, and "user" for "human" and the like.
std::string usual_role(std::string_view spelled);

// Takes {"role", "content"} and ShareGPT's {"from", "value"} alike, and gives the former, with no
// null field but the content. A reply that is not to be learned gets a "weight" of 0. `where` names
// the message in an InputError.
Json read_message(const Json& saved, const ColumnChoices& choices, std::string_view where);

}  // namespace shardlm
