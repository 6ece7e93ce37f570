#include "formats/data/row.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "formats/data/messages.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "formats/json/json_object.h"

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
    if (item.is_boolean() && key != "input_ids" && key != "labels") {
      integers.push_back(item == true ? 1 : 0);
      continue;
    }
    const double number = item.is_number() ? item.get<double>() : 0.5;
    const bool fits = std::abs(number) <= std::numeric_limits<int32_t>::max();
    if (!fits || number != static_cast<int32_t>(number)) {
      throw InputError("{}[{}] must be a whole number of at most 31 bits", key, integers.size());
    }
    integers.push_back(static_cast<int32_t>(number));
  }
  return integers;
}

// Each leaves the tokens where it is 0 out of the loss.
constexpr auto loss_masks = std::to_array<std::string_view>(
    {"completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask"});

DataRow read_ids(const Json& row, const ColumnChoices& /*choices*/) {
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
  const auto mask_in = [&](std::string_view key) {
    std::vector<int32_t> mask = beside_ids(key, std::vector(ids.size(), 1));
    for (size_t index = 0; index < mask.size(); ++index) {
      if (mask[index] != 0 && mask[index] != 1)
        throw InputError("{}[{}] must be 0 or 1", key, index);
    }
    return mask;
  };
  IdsRow kept;
  std::vector<int32_t> labels = beside_ids("labels", ids);
  for (const std::string_view key : loss_masks) {
    if (!row.contains(key)) continue;
    const std::vector<int32_t> mask = mask_in(key);
    for (size_t index = 0; index < ids.size(); ++index) {
      if (mask[index] == 1 || labels[index] == ignored_label) continue;
      labels[index] = ignored_label;
      kept.is_masked = true;
    }
  }
  const std::vector<int32_t> attended = mask_in("attention_mask");
  for (size_t index = 0; index < ids.size(); ++index) {
    if (attended[index] == 0) continue;
    kept.ids.push_back(ids[index]);
    kept.labels.push_back(labels[index]);
  }
  if (kept.ids.empty()) throw InputError(R"("input_ids" has no tokens; remove the row)");
  return kept;
}

Json message_of(std::string_view role, Json content) {
  return {{"role", role}, {"content", std::move(content)}};
}

Json messages_in(const Json& row, std::string_view key, const ColumnChoices& choices) {
  Json messages = list_in(row, key);
  if (messages.empty()) throw InputError(R"("{}" has no messages; remove the row)", key);
  for (size_t index = 0; index < messages.size(); ++index) {
    messages[index] = read_message(messages[index], choices, fmt::format("{}[{}]", key, index));
  }
  return messages;
}

ChatRow chat_of(const Json& row, Json messages) {
  if (messages.size() > max_messages) {
    throw InputError("this row has more than {} messages, the limit; split it", max_messages);
  }
  const std::string system = string_in(row, "system");
  const Json& first = messages.front();
  if (!system.empty() && first.at("role") != "system") {
    messages.insert(messages.begin(), message_of("system", system));
  } else if (const std::string* own = find_string(first, "content");
             !trim(system).empty() &&
             (own == nullptr || own->find(trim(system)) == std::string::npos)) {
    throw InputError(
        R"("system" differs from the system message that the row has too; keep one. To learn the )"
        "row without it, add --ignore-columns system");
  }
  ChatRow chat{.messages = std::make_shared<const Json>(std::move(messages))};
  Json tools = list_in(row, "tools");
  if (!tools.empty()) chat.tools = std::make_shared<const Json>(std::move(tools));
  return chat;
}

DataRow read_messages(const Json& row, const ColumnChoices& choices) {
  return chat_of(row, messages_in(row, "messages", choices));
}

DataRow read_conversations(const Json& row, const ColumnChoices& choices) {
  return chat_of(row, messages_in(row, "conversations", choices));
}

// What comes before a prompt that goes through no chat template.
std::string system_prefix(const Json& row) {
  const std::string system = string_in(row, "system");
  return system.empty() ? "" : system + "\n\n";
}

std::string after_system(const Json& row, const std::string& prompt) {
  const std::string system = system_prefix(row);
  // A prompt that was rendered beforehand has it already.
  const bool has_system = prompt.find(trim(system)) != std::string::npos && prompt.starts_with('<');
  return has_system || prompt.starts_with(system) ? prompt : system + prompt;
}

// Only a chat template has a place for tools.
bool needs_template(const Json& row, std::initializer_list<std::string_view> keys) {
  const auto has_messages = [&](std::string_view key) {
    return member_or_null(row, key).is_structured();
  };
  return std::ranges::any_of(keys, has_messages) || !list_in(row, "tools").empty();
}

// A string is a message of that `role`.
Json turns_in(const Json& row, std::string_view key, std::string_view role,
              const ColumnChoices& choices) {
  const Json& value = row.at(key);
  if (value.is_array()) return messages_in(row, key, choices);
  if (value.contains("role") || value.contains("from")) {
    return Json::array({read_message(value, choices, key)});
  }
  return Json::array({message_of(role, string_in(row, key))});
}

bool is_assistants(const Json& message) {
  return message.at("role") == "assistant";
}

ChatRow completed_chat(const Json& row, Json messages, const Json& completion) {
  for (Json& message : messages) {
    if (is_assistants(message)) message["weight"] = 0;
  }
  messages.insert(messages.end(), completion.begin(), completion.end());
  return chat_of(row, std::move(messages));
}

DataRow read_completion(const Json& row, const ColumnChoices& choices) {
  if (!needs_template(row, {"prompt", "completion"})) {
    return TextRow{.prompt = after_system(row, string_in(row, "prompt")),
                   .completion = string_in(row, "completion")};
  }
  Json prompt = turns_in(row, "prompt", "user", choices);
  return completed_chat(row, std::move(prompt), turns_in(row, "completion", "assistant", choices));
}

constexpr std::array<std::string_view, 2> pair_columns{"chosen", "rejected"};

// As in TRL, the prompt is what both sides start with, and leaves each at least a character.
TextPair read_text_pair(const Json& row) {
  TextPair pair{.prompt = string_in(row, "prompt"),
                .completions = {string_in(row, "chosen"), string_in(row, "rejected")}};
  auto& [chosen, rejected] = pair.completions;
  const size_t shorter = std::min(chosen.size(), rejected.size());
  if (!row.contains("prompt") && shorter > 0) {
    const size_t shared = common_start(chosen, rejected);
    size_t size = character_start(chosen, std::min(shared, shorter - 1));
    if (shared < shorter && size > 0 && chosen[size - 1] == ' ') --size;
    pair.prompt = chosen.substr(0, size);
    chosen.erase(0, size);
    rejected.erase(0, size);
  }
  if (!row.contains("prompt") && pair.prompt.empty()) {
    throw InputError(
        R"("chosen" and "rejected" need a "prompt", or to start with the same text. A prompt )"
        "under another name needs a flag like --columns prompt=question");
  }
  pair.prompt = after_system(row, pair.prompt);
  return pair;
}

// Whatever the order of their fields.
bool is_same_message(const Json& one, const Json& other) {
  return nlohmann::json(one) == nlohmann::json(other);
}

// Takes the prompt out of the sides, if they have it.
Json take_prompt(const Json& row, std::array<Json, 2>& sides, const ColumnChoices& choices) {
  const auto take = [&](ptrdiff_t count) {
    Json taken(sides[0].begin(), sides[0].begin() + count);
    for (Json& side : sides)
      side.erase(side.begin(), side.begin() + count);
    return taken;
  };
  const auto shared_with = [](const Json& one, const Json& other) {
    return std::mismatch(one.begin(), one.end(), other.begin(), other.end(), is_same_message)
               .first -
           one.begin();
  };
  const ptrdiff_t shared = std::min(
      {shared_with(sides[0], sides[1]), std::ssize(sides[0]) - 1, std::ssize(sides[1]) - 1});
  const bool has_own_prompt = !is_assistants(sides[0].front()) || !is_assistants(sides[1].front());
  const Json& given = member_or_null(row, "prompt");
  if (!given.is_null() && (!has_own_prompt || given.is_structured())) {
    Json prompt = turns_in(row, "prompt", "user", choices);
    const ptrdiff_t size = std::ssize(prompt);
    return size <= shared && shared_with(prompt, sides[0]) == size ? take(size) : prompt;
  }
  if (shared == 0) {
    throw InputError(
        R"("chosen" and "rejected" must answer one prompt. Start both with the same messages, or )"
        R"(give only their replies beside a "prompt")");
  }
  // Published sets often have the question once more, as a string.
  if (!is_copy_of(given, sides[0])) {
    throw InputError(
        R"("prompt" differs from the one that "chosen" and "rejected" start with; keep one. To )"
        "learn the row without it, add --ignore-columns prompt");
  }
  return take(shared);
}

DataRow read_pair(const Json& row, const ColumnChoices& choices) {
  if (!needs_template(row, {"prompt", "chosen", "rejected"})) return read_text_pair(row);
  std::array sides{turns_in(row, "chosen", "assistant", choices),
                   turns_in(row, "rejected", "assistant", choices)};
  const Json prompt = take_prompt(row, sides, choices);
  ChatPair pair;
  for (size_t index = 0; index < sides.size(); ++index) {
    const auto is_left_out = [](const Json& message) {
      return is_assistants(message) && member_or_null(message, "weight") == 0;
    };
    const Json& side = sides.at(index);
    if (std::ranges::none_of(side, is_assistants) || std::ranges::any_of(side, is_left_out)) {
      throw InputError(R"("{}" must have a reply after the prompt, and none with a "weight" of 0)",
                       pair_columns.at(index));
    }
    pair.sides.at(index) = completed_chat(row, prompt, side);
    pair.prompt_messages = pair.sides.at(index).messages->size() - side.size();
  }
  return pair;
}

DataRow read_alpaca(const Json& row, const ColumnChoices& /*choices*/) {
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
  if (has_history || chat.tools) return chat;

  std::string prompt = system_prefix(row);
  prompt += fmt::format("### Instruction:\n{}\n\n", instruction);
  if (has_input) prompt += fmt::format("### Input:\n{}\n\n", input);
  chat.as_text = {.prompt = prompt + "### Response:\n", .completion = output};
  return chat;
}

DataRow read_text(const Json& row, const ColumnChoices& /*choices*/) {
  return TextRow{.completion = string_in(row, "text")};
}

struct Kind {
  // It needs both, which may be the same.
  std::array<std::string_view, 2> columns;
  std::array<std::string_view, 4> optional_columns;
  DataRow (*read)(const Json& row, const ColumnChoices& choices);
};

// A row that has the columns of several kinds is of the first.
constexpr std::array kinds{
    Kind{{"input_ids", "input_ids"}, {"labels", "attention_mask"}, read_ids},
    Kind{pair_columns, {"prompt", "system", "tools"}, read_pair},
    Kind{{"messages", "messages"}, {"system", "tools"}, read_messages},
    Kind{{"conversations", "conversations"}, {"system", "tools"}, read_conversations},
    Kind{{"prompt", "completion"}, {"system", "tools"}, read_completion},
    Kind{{"instruction", "output"}, {"input", "history", "system", "tools"}, read_alpaca},
    Kind{{"text", "text"}, {}, read_text},
};

template <class Has>
const Kind* find_kind(const Has& has) {
  const auto* found = std::ranges::find_if(
      kinds, [&](const Kind& kind) { return std::ranges::all_of(kind.columns, has); });
  return found == kinds.end() ? nullptr : found;
}

}  // namespace

DataRow read_data_row(const Json& object, const ColumnChoices& choices) {
  const Json row = select_columns(object, choices);
  if (const Kind* kind = find_kind([&](std::string_view key) { return row.contains(key); })) {
    DataRow read = kind->read(row, choices);
    std::vector<std::string_view> used(kind->columns.begin(), kind->columns.end());
    used.insert(used.end(), kind->optional_columns.begin(), kind->optional_columns.end());
    if (kind->read == read_ids) used.insert(used.end(), loss_masks.begin(), loss_masks.end());
    refuse_unread_columns(row, used);
    return read;
  }

  std::string present;
  for (const auto& [key, value] : object.items()) {
    if (!value.is_null()) present += fmt::format("{}\"{}\"", present.empty() ? "" : ", ", key);
  }
  throw InputError("a row needs {}, but this one has {}. {}", kinds_of_row,
                   present.empty() ? "no values" : printable(present), other_names_advice);
}

bool names_a_kind_of_row(std::span<const std::string> columns) {
  const auto has = [&](std::string_view name) { return std::ranges::count(columns, name) > 0; };
  return find_kind(has) != nullptr;
}

}  // namespace shardlm
