#include "formats/data_row.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "formats/characters.h"
#include "formats/json_member.h"
#include "formats/json_object.h"

namespace shardlm {
namespace {

// A template goes through all of them several times, however few are kept.
constexpr size_t max_messages = 10000;

std::string string_in(const Json& row, std::string_view key) {
  const Json* value = find_member(row, key);
  if (value == nullptr) return "";
  if (!value->is_string()) {
    throw InputError(R"("{}" must be a string, not a JSON {})", key, value->type_name());
  }
  return value->get<std::string>();
}

// Data sets often keep a list as JSON in a string, because its items differ in shape.
Json list_in(const Json& row, std::string_view key) {
  const Json* value = find_member(row, key);
  if (value == nullptr) return Json::array();
  const std::string* text = value->get_ptr<const std::string*>();
  if (text != nullptr && text->empty()) return Json::array();
  const bool is_encoded = text != nullptr && trim_start(*text).starts_with('[');
  Json list = is_encoded ? parse_json(*text, fmt::format("\"{}\"", key)) : *value;
  if (!list.is_array()) {
    throw InputError(R"("{}" must be a list, not a JSON {})", key, list.type_name());
  }
  return list;
}

std::vector<int32_t> integers_in(const Json& row, std::string_view key) {
  std::vector<int32_t> integers;
  for (const Json& item : list_in(row, key)) {
    const double number = item.is_number() ? item.get<double>() : 0.5;
    const bool fits = std::abs(number) <= std::numeric_limits<int32_t>::max();
    if (!fits || number != static_cast<int32_t>(number)) {
      throw InputError("{}[{}] must be a whole number of at most 31 bits", key, integers.size());
    }
    integers.push_back(static_cast<int32_t>(number));
  }
  return integers;
}

DataRow read_ids(const Json& row) {
  const std::vector<int32_t> ids = integers_in(row, "input_ids");
  const auto beside_ids = [&](std::string_view key, const std::vector<int32_t>& absent) {
    if (find_member(row, key) == nullptr) return absent;
    std::vector<int32_t> values = integers_in(row, key);
    if (values.size() != ids.size()) {
      throw InputError(R"("{}" has {} items, but "input_ids" has {}; give one for each id)", key,
                       values.size(), ids.size());
    }
    return values;
  };
  const std::vector<int32_t> labels = beside_ids("labels", ids);
  const std::vector<int32_t> mask = beside_ids("attention_mask", std::vector(ids.size(), 1));

  IdsRow kept;
  for (size_t index = 0; index < ids.size(); ++index) {
    if (mask[index] == 0) continue;
    if (mask[index] != 1) throw InputError("attention_mask[{}] must be 0 or 1", index);
    kept.ids.push_back(ids[index]);
    kept.labels.push_back(labels[index]);
  }
  if (kept.ids.empty()) throw InputError(R"("input_ids" has no tokens; remove the row)");
  return kept;
}

Json message_of(std::string_view role, Json content) {
  return {{"role", role}, {"content", std::move(content)}};
}

std::string_view usual_role(std::string_view speaker) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> roles{{
      {"human", "user"},
      {"gpt", "assistant"},
      {"chatgpt", "assistant"},
      {"bing", "assistant"},
      {"bard", "assistant"},
      {"bot", "assistant"},
      {"model", "assistant"},
      {"observation", "tool"},
      {"function_response", "tool"},
  }};
  const auto* found = std::ranges::find(roles, speaker, &decltype(roles)::value_type::first);
  return found == roles.end() ? speaker : found->second;
}

// ShareGPT writes a call as {"name", "arguments"}, or a list of those, in a string.
Json tool_call_message(const std::string& value) {
  Json calls = parse_json(value, "a function_call's value");
  if (!calls.is_array()) calls = Json::array({std::move(calls)});
  Json message = message_of("assistant", "");
  for (const Json& call : calls) {
    message["tool_calls"].push_back({{"type", "function"}, {"function", call}});
  }
  return message;
}

// Takes {"role", "content"} and ShareGPT's {"from", "value"} alike.
Json read_message(const Json& saved, std::string_view key, size_t index) {
  const bool is_sharegpt = find_member(saved, "role") == nullptr;
  const Json* speaker = find_member(saved, is_sharegpt ? "from" : "role");
  if (speaker == nullptr || !speaker->is_string()) {
    throw InputError(R"({}[{}] must have a "role" and a "content", or a "from" and a "value")", key,
                     index);
  }
  const std::string name = lower_case(trim(speaker->get<std::string>()));
  if (is_sharegpt && name == "function_call") return tool_call_message(string_in(saved, "value"));

  Json message =
      message_of(usual_role(name), saved.value(is_sharegpt ? "value" : "content", Json()));
  for (const auto& [field, value] : saved.items()) {
    if (!value.is_null() && !message.contains(field)) message[field] = value;
  }
  const Json* weight = find_member(message, "weight");
  if (weight != nullptr && *weight != 0 && *weight != 1) {
    throw InputError("{}[{}].weight must be 0 or 1", key, index);
  }
  return message;
}

Json messages_in(const Json& row, std::string_view key) {
  Json messages = list_in(row, key);
  if (messages.empty()) throw InputError(R"("{}" has no messages; remove the row)", key);
  for (size_t index = 0; index < messages.size(); ++index) {
    messages[index] = read_message(messages[index], key, index);
  }
  return messages;
}

ChatRow chat_of(const Json& row, Json messages) {
  if (messages.size() > max_messages) {
    throw InputError("this row has more than {} messages, the limit; split it", max_messages);
  }
  const std::string system = string_in(row, "system");
  if (!system.empty() && messages.front().at("role") != "system") {
    messages.insert(messages.begin(), message_of("system", system));
  }
  ChatRow chat{.messages = std::make_shared<const Json>(std::move(messages))};
  Json tools = list_in(row, "tools");
  if (!tools.empty()) chat.tools = std::make_shared<const Json>(std::move(tools));
  return chat;
}

DataRow read_messages(const Json& row) {
  return chat_of(row, messages_in(row, "messages"));
}

DataRow read_conversations(const Json& row) {
  return chat_of(row, messages_in(row, "conversations"));
}

DataRow read_completion(const Json& row) {
  if (!row.at("prompt").is_array() && !row.at("completion").is_array()) {
    return TextRow{.prompt = string_in(row, "prompt"), .completion = string_in(row, "completion")};
  }
  const auto turns = [&](std::string_view key, std::string_view role) {
    if (row.at(key).is_array()) return messages_in(row, key);
    return Json::array({message_of(role, string_in(row, key))});
  };
  Json messages = turns("prompt", "user");
  for (Json& message : messages) {
    if (message.at("role") == "assistant") message["weight"] = 0;
  }
  for (Json& message : turns("completion", "assistant"))
    messages.push_back(std::move(message));
  return chat_of(row, std::move(messages));
}

DataRow read_alpaca(const Json& row) {
  const std::string instruction = string_in(row, "instruction");
  const std::string input = string_in(row, "input");
  const std::string output = string_in(row, "output");
  const bool has_input = !trim(input).empty();

  Json messages = Json::array();
  for (const Json& pair : list_in(row, "history")) {
    if (!pair.is_array() || pair.size() != 2) {
      throw InputError(R"("history" must be a list of [instruction, output] pairs)");
    }
    messages.push_back(message_of("user", pair[0]));
    messages.push_back(message_of("assistant", pair[1]));
  }
  const bool has_history = !messages.empty();
  messages.push_back(message_of("user", has_input ? instruction + "\n\n" + input : instruction));
  messages.push_back(message_of("assistant", output));
  ChatRow chat = chat_of(row, std::move(messages));
  if (has_history) return chat;

  std::string prompt = string_in(row, "system");
  if (!prompt.empty()) prompt += "\n\n";
  prompt += fmt::format("### Instruction:\n{}\n\n", instruction);
  if (has_input) prompt += fmt::format("### Input:\n{}\n\n", input);
  chat.as_text = {.prompt = prompt + "### Response:\n", .completion = output};
  return chat;
}

DataRow read_text(const Json& row) {
  return TextRow{.completion = string_in(row, "text")};
}

struct Kind {
  // It needs both, which may be the same.
  std::array<std::string_view, 2> columns;
  DataRow (*read)(const Json& row);
};

// A row that has the columns of several kinds is of the first.
constexpr std::array kinds{
    Kind{.columns = {"input_ids", "input_ids"}, .read = read_ids},
    Kind{.columns = {"messages", "messages"}, .read = read_messages},
    Kind{.columns = {"conversations", "conversations"}, .read = read_conversations},
    Kind{.columns = {"prompt", "completion"}, .read = read_completion},
    Kind{.columns = {"instruction", "output"}, .read = read_alpaca},
    Kind{.columns = {"text", "text"}, .read = read_text},
};

template <class Has>
const Kind* find_kind(const Has& has) {
  const auto* found = std::ranges::find_if(
      kinds, [&](const Kind& kind) { return std::ranges::all_of(kind.columns, has); });
  return found == kinds.end() ? nullptr : found;
}

}  // namespace

DataRow read_data_row(const Json& object) {
  const Kind* kind =
      find_kind([&](std::string_view key) { return find_member(object, key) != nullptr; });
  if (kind != nullptr) return kind->read(object);

  std::string present;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_null()) present += fmt::format("{}\"{}\"", present.empty() ? "" : ", ", key);
  }
  throw InputError("a row needs {}, but this one has {}", kinds_of_row,
                   present.empty() ? "no values" : printable(present));
}

bool names_a_kind_of_row(std::span<const std::string> columns) {
  const auto has = [&](std::string_view name) { return std::ranges::count(columns, name) > 0; };
  return find_kind(has) != nullptr;
}

bool is_row_column(std::string_view name) {
  const auto needs_it = [&](const Kind& kind) {
    return std::ranges::count(kind.columns, name) > 0;
  };
  return std::ranges::any_of(kinds, needs_it);
}

}  // namespace shardlm
