// Brings what clients send into the shapes that gpt-oss's template takes.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace shardlm {

// Of a template's variables, whose messages are normalized and whose tools have been checked.
void fit_to_harmony(nlohmann::ordered_json& variables);

}  // namespace shardlm
