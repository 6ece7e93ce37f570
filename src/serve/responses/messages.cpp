#include "serve/responses/messages.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "serve/protocol.h"

namespace shardlm::serve::responses {
namespace {

constexpr size_t max_parts = 16384;

constexpr auto text_parts = std::to_array<std::string_view>(
    {"input_text", "output_text", "reasoning_text", "summary_text", "text"});
constexpr auto other_parts = std::to_array<std::string_view>(
    {"encrypted_content", "input_audio", "input_file", "input_image"});

// What OpenAI's own tools did in a conversation that began there. The replies after them remain.
constexpr auto hosted_items = std::to_array<std::string_view>(
    {"code_interpreter_call", "computer_call", "computer_call_output", "file_search_call",
     "image_generation_call", "mcp_approval_request", "mcp_approval_response", "mcp_call",
     "mcp_list_tools", "web_search_call"});

// The built-in tools that a client runs.
constexpr auto client_calls =
    std::to_array<std::string_view>({"apply_patch_call", "local_shell_call", "shell_call"});

bool is_among(std::string_view type, std::span<const std::string_view> types) {
  return std::ranges::find(types, type) != types.end();
}

// Of a string, or of a list of parts.
std::string text_of(const Field& content, bool must_be_text = false) {
  if (content && !content.json()->is_array()) return *content.text();
  std::vector<std::string> texts;
  for (const Field& part : content.items(max_parts)) {
    const std::string type = *part["type"].required().text();
    if (is_among(type, text_parts)) {
      texts.push_back(*part["text"].required().text());
    } else if (type == "refusal") {
      texts.push_back(*part["refusal"].required().text());
    } else if (must_be_text || !is_among(type, other_parts)) {
      part["type"].refuse(
          fmt::format(R"(is "{}", but this server reads only text)", printable(type)),
          chat::ErrorKind::unsupported);
    } else {
      texts.push_back(fmt::format("[{} left out: this model reads only text]", type));
    }
  }
  return fmt::to_string(fmt::join(texts, "\n"));
}

std::string thought_of(const Field& item) {
  if (std::string text = text_of(item["content"]); !text.empty()) return text;
  const std::string encrypted = item["encrypted_content"].text().value_or("");
  if (!encrypted.starts_with(plain_thought_prefix)) return text_of(item["summary"]);
  return encrypted.substr(plain_thought_prefix.size());
}

void append(Json& field, const std::string& text) {
  if (field.is_null()) field = "";
  auto& whole = field.get_ref<std::string&>();
  if (!whole.empty() && !text.empty()) whole += "\n\n";
  whole += text;
}

// The tools themselves join the request's, so their names are enough.
std::string found_tools(const Field& tools) {
  std::vector<std::string> names;
  for (const Field& tool : tools.items(max_parts))
    names.push_back(tool["name"].text().value_or(*tool["type"].text()));
  if (names.empty()) return "No tools were found.";
  return fmt::format("These are now among your tools: {}", fmt::join(names, ", "));
}

}  // namespace

void MessageBuilder::add_text(std::string_view role, const std::string& text) {
  append(message_of(role)["content"], text);
}

void MessageBuilder::add_item(const Field& item, bool is_last) {
  const std::string type = item.required()["type"].text().value_or("message");
  if (type == "message") {
    add_message(item, is_last);
  } else if (type == "agent_message") {
    add_text("user", text_of(item["content"].required()));
  } else if (type == "reasoning") {
    const std::string thought = thought_of(item);
    if (!thought.empty()) append(message_of("assistant")["reasoning_content"], thought);
  } else if (type == "function_call") {
    add_call(item, function_name(item), *item["arguments"].required().text());
  } else if (type == "custom_tool_call") {
    add_call(item, function_name(item), {{custom_input, *item["input"].required().text()}});
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    add_result(item["call_id"], text_of(item["output"].required()));
  } else if (type == "additional_tools") {
    tools_.load(item["tools"].required());
  } else if (type == "tool_search_call") {
    // One that OpenAI ran has no id, and neither has its output.
    if (item["call_id"]) add_call(item, search_tool, *item["arguments"].required().json());
  } else if (type == "tool_search_output") {
    tools_.load(item["tools"].required());
    if (item["call_id"]) add_result(item["call_id"], found_tools(item["tools"]));
  } else if (is_among(type, client_calls)) {
    const Field action = item[type == "apply_patch_call" ? "operation" : "action"];
    add_call(item, type.substr(0, type.rfind('_')), *action.required().json());
  } else if (type.ends_with("_output") && is_among(type.substr(0, type.rfind('_')), client_calls)) {
    const Json& output = *item[item["output"] ? "output" : "status"].required().json();
    add_result(item[item["call_id"] ? "call_id" : "id"],
               output.is_string() ? output.get<std::string>() : json_text(output));
  } else if (!is_among(type, hosted_items)) {
    item["type"].refuse(fmt::format(R"(is "{}", which is not supported)", printable(type)),
                        chat::ErrorKind::unsupported);
  }
}

Json& MessageBuilder::message_of(std::string_view role) {
  if (messages_.empty() || messages_.back()["role"] != role) {
    messages_.push_back({{"role", role}, {"content", ""}});
  }
  return messages_.back();
}

void MessageBuilder::add_message(const Field& item, bool is_last) {
  std::string role = *item["role"].required().one_of({"system", "developer", "user", "assistant"});
  if (role == "developer") role = "system";
  add_text(role, text_of(item["content"].required(), is_last));
}

void MessageBuilder::add_call(const Field& item, std::string name, Json arguments) {
  const std::string id = *item["call_id"].required().text();
  message_of("assistant")["tool_calls"].push_back(
      {{"id", id},
       {"type", "function"},
       {"function", {{"name", std::move(name)}, {"arguments", std::move(arguments)}}}});
}

void MessageBuilder::add_result(const Field& call_id, std::string text) {
  const std::string id = *call_id.required().text();
  messages_.push_back({{"role", "tool"}, {"tool_call_id", id}, {"content", std::move(text)}});
}

}  // namespace shardlm::serve::responses
