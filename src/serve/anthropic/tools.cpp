#include "serve/anthropic/tools.h"

#include <utility>

namespace shardlm::serve::anthropic {
namespace {

constexpr size_t max_tools = 4096;

Json function_of(const Field& tool) {
  Json function{{"name", *tool["name"].required().text()},
                {"description", tool["description"].text().value_or("")},
                {"parameters", tool["input_schema"].object()}};
  if (tool["strict"].flag() == true) function["strict"] = true;
  return {{"type", "function"}, {"function", std::move(function)}};
}

}  // namespace

Tools read_tools(const Field& list) {
  Tools tools;
  bool needs_servers_search = false;
  for (const Field& tool : list.items(max_tools)) {
    const std::string type = tool.required()["type"].text().value_or("custom");
    needs_servers_search = needs_servers_search || type.starts_with("tool_search_tool");
    if (type != "custom") continue;
    const bool is_deferred = tool["defer_loading"].flag().value_or(false);
    (is_deferred ? tools.deferred : tools.listed).push_back(function_of(tool));
  }
  // With no tool of the client's to find them, the model would never see them.
  const bool lists_all = needs_servers_search || tools.listed.empty();
  for (Json& tool : tools.deferred) {
    if (lists_all) {
      tools.listed.push_back(std::move(tool));
    } else {
      tools.descriptions.emplace(tool["function"]["name"], tool["function"].dump());
    }
  }
  if (lists_all) tools.deferred.clear();
  return tools;
}

}  // namespace shardlm::serve::anthropic
