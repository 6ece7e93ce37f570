#include "serve/responses/tools.h"

#include <algorithm>
#include <set>
#include <utility>

namespace shardlm::serve::responses {
namespace {

constexpr size_t max_tools = 4096;
constexpr size_t max_name_bytes = 127;

// OpenAI runs any other kind, or has trained its own models on it, so it has no name.
bool is_built_in(const Field& tool) {
  const std::string type = *tool.required()["type"].required().text();
  return type != "function" && type != "custom" && !tool["name"];
}

// Not with a dot, which some syntaxes of calls give a meaning.
std::string qualified(const std::string& name_space, const std::string& name) {
  // OpenAI's name for the tools that are in none.
  if (name_space.empty() || name_space == "functions") return name;
  return name_space + (name_space.ends_with("__") ? "" : "__") + name;
}

std::string read_name(const Field& field) {
  std::string name = *field.required().text();
  if (name.empty() || name.size() > max_name_bytes ||
      name.find_first_of("<>\n") != std::string::npos) {
    field.refuse(fmt::format("must have 1 to {} bytes, and no <, > or line end", max_name_bytes));
  }
  return name;
}

Json custom_parameters(const Field& format) {
  Json input{{"type", "string"}, {"description", "The tool's whole input, as plain text."}};
  if (format && format["type"].required().one_of({"text", "grammar"}) == "grammar") {
    const std::string definition = *format["definition"].required().text();
    if (format["syntax"].required().one_of({"lark", "regex"}) == "regex") {
      input["pattern"] = fmt::format("^(?:{})$", definition);
    } else {
      input["description"] = "The tool's whole input, as text in this Lark grammar:\n" + definition;
    }
  }
  return {{"type", "object"},
          {"properties", {{custom_input, std::move(input)}}},
          {"required", Json::array({custom_input})}};
}

Json function_parameters(const Field& parameters) {
  if (!parameters) return {{"type", "object"}, {"properties", Json::object()}};
  if (const Field properties = parameters["properties"]) properties.object();
  return parameters.object();
}

ClientTool read_named_tool(const Field& tool, std::string name_space) {
  const std::string type = *tool["type"].required().text();
  if (type != "function" && type != "custom") {
    tool["type"].refuse(name_space.empty()
                            ? R"(must be "function", "custom", "namespace" or a built-in tool's)"
                            : R"(must be "function" or "custom")");
  }
  return {type == "custom" ? ToolKind::custom : ToolKind::function, std::move(name_space),
          read_name(tool["name"])};
}

}  // namespace

std::string function_name(const Field& item) {
  return qualified(item["namespace"].text().value_or(""), *item["name"].required().text());
}

void ToolTable::add_list(const Field& tools, bool may_repeat) {
  for (const Field& tool : tools.items(max_tools)) {
    const std::string type = *tool.required()["type"].required().text();
    if (type == "namespace") {
      const std::string name = read_name(tool["name"]);
      // The first tool carries it, as it may be long.
      std::string description = tool["description"].text().value_or("");
      for (const Field& member : tool["tools"].required().items(max_tools)) {
        add_tool(member, read_named_tool(member, name), std::exchange(description, {}), may_repeat);
      }
    } else if (type == search_tool && tool["execution"].text() == "client") {
      add_tool(tool, {.kind = ToolKind::search, .name = search_tool}, {}, may_repeat);
    } else if (!is_built_in(tool)) {
      add_tool(tool, read_named_tool(tool, {}), {}, may_repeat);
    }
  }
}

void ToolTable::add_tool(const Field& tool, const ClientTool& known_as, std::string description,
                         bool may_repeat) {
  const std::string name = qualified(known_as.name_space, known_as.name);
  const std::string own_description = tool["description"].text().value_or("");
  if (!description.empty() && !own_description.empty()) description += "\n\n";
  Json function{{"name", name}, {"description", description + own_description}};
  function["parameters"] = known_as.kind == ToolKind::custom
                               ? custom_parameters(tool["format"])
                               : function_parameters(tool["parameters"]);
  if (tool["strict"].flag().value_or(false)) function["strict"] = true;

  const auto [entry, is_new] = entries_.try_emplace(name, Entry{known_as, functions_.size()});
  if (!is_new && !(may_repeat && entry->second.tool == known_as)) {
    tool.refuse(fmt::format("is a second tool named {}", printable(name)));
  }
  if (entries_.size() > max_tools) {
    tool.refuse(fmt::format("makes more than {} tools, the limit", max_tools));
  }
  functions_[entry->second.index] = {{"type", "function"}, {"function", std::move(function)}};
}

void ToolTable::write(const Field& tool_choice, Json& chat) const {
  chat["tools"] = functions_;
  if (!tool_choice) return;
  if (tool_choice.json()->is_string()) {
    chat["tool_choice"] = *tool_choice.one_of({"none", "auto", "required"});
    if (chat["tool_choice"] == "required" && functions_.empty()) {
      tool_choice.refuse(
          "is \"required\", but there is no function to call; built-in tools are not run here");
    }
    return;
  }
  if (tool_choice["type"].required().text() != "allowed_tools") {
    chat["tool_choice"] = {{"type", "function"},
                           {"function", {{"name", chosen_function(tool_choice)}}}};
    return;
  }
  std::set<size_t> allowed;
  for (const Field& tool : tool_choice["tools"].required().items(max_tools)) {
    if (is_built_in(tool)) continue;
    allowed.insert(entries_.at(chosen_function(tool)).index);
  }
  chat["tool_choice"] = tool_choice["mode"].one_of({"auto", "required"}).value_or("auto");
  chat["tools"] = Json::array();
  for (const size_t index : allowed)
    chat["tools"].push_back(functions_[index]);
}

std::string ToolTable::chosen_function(const Field& choice) const {
  const std::string type = *choice["type"].required().text();
  if (type != "function" && type != "custom") {
    choice["type"].refuse(R"(must be "function" or "custom", as no built-in tool is run here)");
  }
  std::string name = function_name(choice);
  if (!entries_.contains(name)) choice["name"].refuse("is not among the tools");
  return name;
}

}  // namespace shardlm::serve::responses
