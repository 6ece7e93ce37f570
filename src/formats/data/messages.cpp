#include "formats/data/messages.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

// Copying an object a member at a time takes the square of its size.
constexpr size_t max_saved_fields = 256;

Json fields_of(const Json& saved, const ColumnChoices& choices, std::string_view where) {
  Json fields = Json::object();
  if (!saved.is_object()) return fields;
  if (saved.size() > max_saved_fields) {
    throw InputError("{} has more than {} fields, the limit", where, max_saved_fields);
  }
  for (const auto& [key, value] : saved.items()) {
    const std::string name = column_name(key);
    if (value.is_null() || choices.ignored.contains(name)) continue;
    if (!fields.emplace(name, Json(value)).second) {
      throw InputError(R"({} has two fields named "{}"; remove one)", where, printable(name));
    }
  }
  return fields;
}

// Data sets often keep calls as JSON in a string, because they differ in shape.
Json list_of_calls(const Json& saved, std::string_view where) {
  const auto* text = saved.get_ptr<const std::string*>();
  if (text != nullptr && trim(*text).empty()) return Json::array();
  Json calls = text == nullptr ? saved : parse_json(*text, fmt::format("the call of {}", where));
  return calls.is_array() ? calls : Json::array({calls});
}

// ShareGPT and OpenAI's older logs have {"name", "arguments"}, or a list of those.
void add_bare_calls(Json& message, const Json& saved, std::string_view where) {
  for (const Json& call : list_of_calls(saved, where)) {
    message["tool_calls"].push_back({{"type", "function"}, {"function", call}});
  }
}

void check_calls(const Json& message, std::string_view where) {
  const bool is_learned = member_or_null(message, "weight") != 0;
  for (const Json& call : member_or_null(message, "tool_calls")) {
    const Json& function = call.contains("function") ? call["function"] : call;
    if (find_string(function, "name") == nullptr) {
      throw InputError(R"(each call of {} must have a "function" with a "name")", where);
    }
    if (function.contains("parameters") && !function.contains("arguments")) {
      throw InputError(R"(a call of {} has "parameters"; name them "arguments")", where);
    }
    const std::string* text = find_string(function, "arguments");
    if (!is_learned || text == nullptr || trim(*text).empty()) continue;
    if (!Json::accept(*text) || !trim_start(*text).starts_with('{')) {
      throw InputError(
          R"(the arguments of a call of {} are no JSON object. Mend them, or give that message a )"
          R"("weight" of 0)",
          where);
    }
  }
}

// Other trainers have their own words for a turn that is only context.
void read_weight(Json& message, std::string_view where) {
  const auto flag = [&](const char* name) {
    const Json& value = message[name];
    if (value == true || value == 1) return true;
    if (value == false || value == 0) return false;
    throw InputError("{}.{} must be 0 or 1", where, name);
  };
  const bool is_reply = message["role"] == "assistant";
  bool is_learned = !message.contains("weight") || flag("weight");
  for (const char* name : {"train", "training", "trainable", "loss", "loss_mask", "loss_scale"}) {
    if (!message.contains(name)) continue;
    if (flag(name) && !is_reply) {
      throw InputError(
          "{}.{} asks to learn a message that is not the assistant's, but only replies are "
          "learned. To learn the row without it, add --ignore-columns {}",
          where, name, name);
    }
    is_learned = is_learned && flag(name);
  }
  if (message.contains("masked") && flag("masked")) is_learned = false;
  if (!is_learned) message["weight"] = 0;

  const Json& label = member_or_null(message, "label");
  const bool is_marked_bad = is_reply && is_learned && (label == false || label == 0);
  for (const std::string_view name : {"mask", "train_detail", "label"}) {
    if (name == "label" ? !is_marked_bad : !message.contains(name)) continue;
    throw InputError(
        R"({}.{} is not applied. Give a reply that is only context a "weight" of 0. To learn the )"
        "row without it, add --ignore-columns {}",
        where, name, name);
  }
}

// An empty string, list or object says nothing.
void refuse_fields(const Json& message, std::initializer_list<std::string_view> names,
                   std::string_view where, std::string_view cause) {
  for (const std::string_view name : names) {
    const Json& value = member_or_null(message, name);
    if (value.empty() || value == Json("") || value == false) continue;
    throw InputError("{}.{} {}. To learn the row without it, add --ignore-columns {}", where, name,
                     cause, name);
  }
}

void check_reasoning(Json& message, std::string_view where) {
  std::string first;
  for (const std::string_view name : reasoning_fields) {
    if (!message.contains(name)) continue;
    const std::string* text = find_string(message, name);
    if (text == nullptr) throw InputError("{}.{} must be a string", where, name);
    if (trim(*text).empty()) continue;
    if (first.empty()) {
      first = trim(*text);
    } else if (trim(*text) == first) {
      message.erase(name);
    } else {
      throw InputError(
          "{} has two fields of reasoning that differ. To learn it without one, add "
          "--ignore-columns {}",
          where, name);
    }
  }
  if (first.empty()) {
    // Logs that have both keep the same reasoning in these.
    refuse_fields(message, {"thought", "thoughts", "reasoning_details", "thinking_blocks"}, where,
                  R"(is not read; give its text as "reasoning_content")");
  } else if (message["content"].is_null()) {
    message["content"] = "";
  }
}

}  // namespace

std::string usual_role(std::string_view spelled) {
  const std::string speaker = lower_case(trim(spelled));
  constexpr std::array<std::pair<std::string_view, std::string_view>, 11> roles{{
      {"human", "user"},
      {"gpt", "assistant"},
      {"chatgpt", "assistant"},
      {"bing", "assistant"},
      {"bard", "assistant"},
      {"bot", "assistant"},
      {"model", "assistant"},
      {"function_call", "assistant"},
      {"observation", "tool"},
      {"function", "tool"},
      {"function_response", "tool"},
  }};
  const auto* found = std::ranges::find(roles, speaker, &decltype(roles)::value_type::first);
  return found == roles.end() ? speaker : std::string(found->second);
}

Json read_message(const Json& saved, const ColumnChoices& choices, std::string_view where) {
  const Json fields = fields_of(saved, choices, where);
  const bool is_sharegpt = !fields.contains("role");
  const std::string* speaker = find_string(fields, is_sharegpt ? "from" : "role");
  if (speaker == nullptr) {
    throw InputError(R"({} must have a "role" and a "content", or a "from" and a "value")", where);
  }
  const std::string name = lower_case(trim(*speaker));
  const Json& content = member_or_null(fields, is_sharegpt ? "value" : "content");
  Json message = {{"role", usual_role(name)}, {"content", content}};
  for (const auto& [field, value] : fields.items()) {
    if (field == "tool_calls") {
      message[field] = list_of_calls(value, where);
    } else if (field != "from" && field != "value" && field != "function_call") {
      message.emplace(field, Json(value));
    }
  }
  if (name == "function_call") {
    message["content"] = "";
    add_bare_calls(message, content, where);
  }
  if (fields.contains("function_call")) add_bare_calls(message, fields["function_call"], where);
  if (member_or_null(message, "tool_calls").empty()) message.erase("tool_calls");
  if (message["content"].is_null() && fields.contains("refusal")) {
    message["content"] = fields["refusal"];
  }
  if (message["content"].is_null() && message["role"] == "tool") message["content"] = "";

  read_weight(message, where);
  check_calls(message, where);
  check_reasoning(message, where);
  refuse_fields(message, {"image", "images", "image_url", "audio", "video", "videos"}, where,
                "is no text, and only text is learned");
  return message;
}

}  // namespace shardlm
