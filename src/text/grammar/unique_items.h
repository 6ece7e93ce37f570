// Meets a schema's uniqueItems, which no grammar can: a set without its repeats is the same set.
#pragma once

#include <string>
#include <string_view>

namespace shardlm {

// Whether without_repeats() may change a text, which then has to be held until it is whole.
bool may_ask_for_sets(std::string_view schema);

// Keeps the first of equal items in each list that the schema calls unique. A text that has no such
// repeats, or is not JSON, stays as it is.
std::string without_repeats(std::string json, std::string_view schema);

}  // namespace shardlm
