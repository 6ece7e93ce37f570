// Turns a request's tools into those that a chat template takes.
#pragma once

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "serve/field.h"

namespace shardlm::serve::anthropic {

// Only those that have a schema. Anthropic runs the others, or has trained its models on them.
struct Tools {
  Json listed = Json::array();
  // An agent adds these to its requests as it finds them. Listing them would change the prompt's
  // start, so each is described where a message refers to it.
  Json deferred = Json::array();
  // Of the deferred ones, by name.
  std::map<std::string, std::string, std::less<>> descriptions;
};

Tools read_tools(const Field& list);

}  // namespace shardlm::serve::anthropic
