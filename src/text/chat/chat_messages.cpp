#include "text/chat/chat_messages.h"

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "text/chat/chat_template.h"
#include "text/reply/reply_form.h"

namespace shardlm {
namespace {

// Templates tend to skip a message of any other role without a word.
constexpr std::array<std::string_view, 4> roles{"system", "user", "assistant", "tool"};
// Copying an object a member at a time takes the square of its size.
constexpr size_t max_message_fields = 64;

// A model's broken arguments come back with every later turn, and must not end the conversation.
Json arguments_object(const Json& arguments) {
  if (arguments.is_object()) return arguments;
  if (arguments.is_null() || arguments == Json("")) return Json::object();
  if (arguments.is_string()) {
    try {
      Json parsed = parse_json(arguments.get_ref<const std::string&>(), "arguments");
      if (parsed.is_object()) return parsed;
    } catch (const InputError&) {
      return {{"arguments", arguments}};
    }
  }
  return {{"arguments", arguments}};
}

void normalize_calls(Json& calls, size_t message) {
  if (!calls.is_array()) throw InputError("messages[{}].tool_calls must be a list", message);
  for (size_t index = 0; index < calls.size(); ++index) {
    Json& call = calls[index];
    if (!call.contains("function") || !call["function"].contains("name") ||
        !call["function"]["name"].is_string()) {
      throw InputError(R"(messages[{}].tool_calls[{}] must have a "function" with a "name")",
                       message, index);
    }
    Json& function = call["function"];
    function["arguments"] = arguments_object(function.value("arguments", Json()));
  }
}

Json normalize_message(const Json& given, size_t index) {
  if (!given.is_object()) return given;
  if (given.size() > max_message_fields) {
    throw InputError("messages[{}] has more than {} fields, the limit", index, max_message_fields);
  }
  Json message = Json::object();
  for (const auto& [key, value] : given.items()) {
    if (!value.is_null()) message[key] = value;
  }
  if (!message.contains("content")) message["content"] = "";
  if (message["role"] == "developer") message["role"] = "system";
  if (message["role"].is_string() &&
      std::ranges::find(roles, message["role"].get<std::string>()) == roles.end()) {
    throw InputError("messages[{}].role must be system, developer, user, assistant or tool", index);
  }
  if (message.contains("reasoning") && !message.contains("reasoning_content")) {
    message["reasoning_content"] = Json(message["reasoning"]);
  }
  if (message.contains("function_call")) {
    throw InputError("messages[{}].function_call is not supported; send tool_calls", index);
  }
  if (message.contains("tool_calls")) {
    normalize_calls(message["tool_calls"], index);
    if (message["tool_calls"].empty()) message.erase("tool_calls");
  }
  return message;
}

void append_text(Json& message, std::string_view separator, std::string_view text) {
  auto& content = message["content"].get_ref<std::string&>();
  if (!content.empty() && !text.empty()) content += separator;
  content += text;
}

// Makes users' messages of those that `converts` picks. Turns must alternate for some templates, so
// they are joined with the user's messages around them.
template <class Predicate>
Json fold_into_user_turns(Json messages, const Predicate& converts) {
  Json folded = Json::array();
  bool follows_converted = false;
  for (size_t index = 0; index < messages.size(); ++index) {
    Json& message = messages[index];
    const bool converted = converts(message, index);
    if (converted) message = {{"role", "user"}, {"content", message["content"]}};
    if ((converted || follows_converted) && message["role"] == "user" && !folded.empty() &&
        folded.back()["role"] == "user") {
      append_text(folded.back(), "\n\n", message["content"].get<std::string>());
    } else {
      folded.push_back(std::move(message));
    }
    follows_converted = converted;
  }
  return folded;
}

std::string call_text(std::string_view quoted_name, std::string_view arguments) {
  return fmt::format("{}\n{{\"name\": {}, \"arguments\": {}}}\n{}", call_begin, quoted_name,
                     arguments, call_end);
}

Json& first_system_message(Json& messages) {
  if (messages.front()["role"] != "system") {
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  }
  return messages.front();
}

// No string holds a raw line end, so each one is layout.
std::string spaced_as_in_python(const Json& value) {
  std::string text;
  for (const char byte : value.dump(/*indent=*/0)) {
    if (byte != '\n') {
      text += byte;
    } else if (text.ends_with(',')) {
      text += ' ';
    }
  }
  return text;
}

std::string describe_tools(const Json& tools) {
  std::string text = "You can call these tools:\n";
  for (const Json& tool : tools)
    text += tool["function"].dump() + '\n';
  return text + "\nWrite each call like this, and its result will follow in the next message:\n" +
         call_text(R"("the tool's name")", R"({"a parameter": "its value"})");
}

}  // namespace

Json normalize_messages(const Json& messages) {
  if (messages.size() > max_messages) {
    throw InputError("messages has more than {} items, the limit", max_messages);
  }
  Json normalized = Json::array();
  for (size_t index = 0; messages.is_array() && index < messages.size(); ++index) {
    normalized.push_back(normalize_message(messages[index], index));
  }
  return prepare_messages(std::move(normalized));
}

Json place_system_messages(Json messages, SystemMessages allowed) {
  if (allowed == SystemMessages::anywhere) return messages;
  const auto is_system = [](const Json& message) { return message["role"] == "system"; };
  if (is_system(messages.front())) {
    const auto others = std::find_if_not(messages.begin(), messages.end(), is_system);
    for (auto next = messages.begin() + 1; next != others; ++next) {
      append_text(messages.front(), "\n\n", next->at("content").get<std::string>());
    }
    messages.erase(messages.begin() + 1, others);
  }
  return fold_into_user_turns(std::move(messages), [&](const Json& message, size_t index) {
    return is_system(message) && (index > 0 || allowed == SystemMessages::nowhere);
  });
}

Json join_questions_to_results(Json messages) {
  Json joined = Json::array();
  for (Json& message : messages) {
    if (message["role"] == "user" && !joined.empty() && joined.back()["role"] == "tool") {
      append_text(joined.back(), "\n\n", message["content"].get<std::string>());
    } else {
      joined.push_back(std::move(message));
    }
  }
  return joined;
}

void spell_out_calls(Json& messages, CallSyntax syntax, std::string_view list_end) {
  for (Json& message : messages) {
    std::string list;
    for (const Json& call : message.value("tool_calls", Json::array())) {
      const std::string name = call["function"]["name"].dump();
      const std::string arguments = call["function"]["arguments"].dump();
      if (syntax == CallSyntax::marked_list) {
        list += fmt::format(R"({}{{"name": {}, "arguments": {}}})", list.empty() ? "" : ", ", name,
                            arguments);
      } else {
        append_text(message, "\n", call_text(name, arguments));
      }
    }
    if (!list.empty()) {
      append_text(message, "\n", fmt::format("{}[{}]{}", marked_list_begin, list, list_end));
    }
    message.erase("tool_calls");
  }
}

void put_tools_in_system_message(Json& messages, const Json& tools) {
  Json functions = Json::array();
  for (const Json& tool : tools)
    functions.push_back(tool["function"]);
  first_system_message(messages)["tools"] = spaced_as_in_python(functions);
}

Json spell_out_tools(Json messages, const Json* tools) {
  if (tools != nullptr) append_text(first_system_message(messages), "\n\n", describe_tools(*tools));
  spell_out_calls(messages, CallSyntax::tagged_json);
  for (Json& message : messages) {
    if (message["role"] == "tool") {
      message["content"] =
          "<tool_response>\n" + message["content"].get<std::string>() + "\n</tool_response>";
    }
  }
  return fold_into_user_turns(std::move(messages), [](const Json& message, size_t /*index*/) {
    return message["role"] == "tool";
  });
}

void shorten_call_ids(Json& messages) {
  std::map<std::string, size_t> numbers;
  const auto shorten = [&](Json& id) {
    id = fmt::format("{:09}", numbers.try_emplace(id.dump(), numbers.size()).first->second);
  };
  for (Json& message : messages) {
    if (message["role"] == "tool") shorten(message["tool_call_id"]);
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"])
      shorten(call["id"]);
  }
}

}  // namespace shardlm
