// Reads the fields that several protocols have in common. Each throws chat::Error.
#pragma once

#include <limits>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "serve/field.h"

namespace shardlm::serve {

constexpr int64_t unbounded = std::numeric_limits<int64_t>::max();

std::shared_ptr<const Json> read_body(std::string_view bytes);

// Empty if the request names none.
std::string read_model(const Field& body);

// One value stands for the list of that value alone.
std::vector<Field> one_or_more(const Field& field, size_t most);

std::vector<std::string> read_stop_strings(const Field& stop);

// A text or token ids, or a list of either.
std::vector<chat::Prompt> read_prompts(const Field& field, size_t most);

// temperature, top_k, top_p, min_p, seed and cache_salt.
chat::ReplyOptions read_common_options(const Field& body);

}  // namespace shardlm::serve
