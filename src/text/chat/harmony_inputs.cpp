#include "text/chat/harmony_inputs.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "formats/json/json_file.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

// Before a call, the template has one place for text, and refuses a message that has two.
void fit_harmony_thought(Json& message) {
  const std::string* given = find_string(message, "thinking");
  if (given == nullptr) given = find_string(message, "reasoning_content");
  std::string thought = given == nullptr ? "" : *given;
  message.erase("thinking");
  if (thought.empty()) return;
  const std::string* content = find_string(message, "content");
  if (message.contains("tool_calls") && content != nullptr && !content->empty()) {
    thought += "\n\n" + *content;
    message["content"] = "";
  }
  message["thinking"] = std::move(thought);
}

// The template writes only a message's first call, and takes each result for that of the latest.
// So each call gets a message of its own, and then its results: those with its id, or else the one
// in its place.
void add_calls_in_turn(Json message, std::vector<Json> results, Json& fitted) {
  const Json calls = std::move(message["tool_calls"]);
  std::map<std::string, size_t> places;
  for (size_t index = 0; index < calls.size(); ++index) {
    const std::string* id = find_string(calls[index], "id");
    if (id != nullptr && !places.emplace(*id, index).second) places[*id] = calls.size();
  }
  std::vector<std::vector<Json>> by_call(calls.size());
  for (size_t index = 0; index < results.size(); ++index) {
    const std::string* id = find_string(results[index], "tool_call_id");
    const auto found = id == nullptr ? places.end() : places.find(*id);
    const bool is_known = found != places.end() && found->second < calls.size();
    by_call[is_known ? found->second : std::min(index, calls.size() - 1)].push_back(
        std::move(results[index]));
  }
  for (size_t index = 0; index < calls.size(); ++index) {
    message["tool_calls"] = Json::array({calls[index]});
    fitted.push_back(std::exchange(message, {{"role", "assistant"}, {"content", ""}}));
    std::ranges::move(by_call[index], std::back_inserter(fitted));
  }
}

Json fit_harmony_messages(Json messages) {
  Json fitted = Json::array();
  for (size_t index = 0; index < messages.size();) {
    Json message = std::move(messages[index++]);
    const bool is_reply = message["role"] == "assistant";
    if (is_reply) fit_harmony_thought(message);
    if (!is_reply || !message.contains("tool_calls")) {
      fitted.push_back(std::move(message));
      continue;
    }
    std::vector<Json> results;
    while (index < messages.size() && messages[index]["role"] == "tool") {
      results.push_back(std::move(messages[index++]));
    }
    add_calls_in_turn(std::move(message), std::move(results), fitted);
  }
  return fitted;
}

}  // namespace

void fit_to_harmony(Json& variables) {
  variables["messages"] = fit_harmony_messages(std::move(variables["messages"]));
  if (variables.contains("tools")) {
    for (Json& tool : variables["tools"]) {
      Json& description = tool["function"]["description"];
      if (description.is_null()) description = "";
    }
  }
  // The model knows low, medium and high.
  if (!variables.contains("reasoning_effort")) return;
  Json& effort = variables["reasoning_effort"];
  if (effort == "none" || effort == "minimal") effort = "low";
  if (effort == "xhigh" || effort == "max") effort = "high";
}

}  // namespace shardlm
