// Turns a request's system prompt and messages into those that a chat template takes.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "serve/anthropic/tools.h"
#include "serve/field.h"

namespace shardlm::serve::anthropic {

struct History {
  Json messages = Json::array();
  Continued prefill = Continued::nothing;
  // The last that a system message set.
  std::optional<std::string> effort;
};

History read_history(const Field& body, const Tools& tools);

std::optional<std::string> read_effort(const Field& output_config);

}  // namespace shardlm::serve::anthropic
