#include "serve/batch/line.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/data/columns.h"
#include "formats/data/prompt_file.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "serve/openai/requests.h"

namespace shardlm::batch {
namespace {

// The server reads or refuses these, but in a file they are likelier to be the user's own columns.
constexpr std::array own_columns{
    "id",      "audio", "cache_salt", "documents",  "format",     "functions",
    "grammar", "lora",  "model",      "modalities", "moderation", "min_length",
    "options", "regex", "stream",     "suffix",     "verbosity"};
// So are these, unless they are true or false.
constexpr std::array own_columns_or_switches{"echo", "logprobs", "reasoning", "think", "thinking"};

chat::Prompt raw_prompt_of(const Json& value, std::string_view key) {
  if (key == "prompt") {
    if (!value.is_string()) throw InputError(R"("prompt" must be a string)");
    return value.get<std::string>();
  }
  const auto is_id = [](const Json& id) {
    return id.is_number_unsigned() && id.get<uint64_t>() <= std::numeric_limits<int32_t>::max();
  };
  if (!value.is_array() || !std::ranges::all_of(value, is_id)) {
    throw InputError(R"("prompt_ids" must be a list of token ids, each a whole number from 0 up)");
  }
  return value.get<std::vector<int32_t>>();
}

void refuse_system_column(const Json& row) {
  for (const auto& [key, value] : row.items()) {
    const std::string name = column_name(key);
    const bool is_system = name == "system" || name == "system_prompt" || name == "system_message";
    if (!is_system || value.is_null() || value == Json("")) continue;
    throw InputError(R"("{}" is not applied; make it the first of the line's "messages", with the )"
                     R"(role "system")",
                     key);
  }
}

// As Ollama and OpenRouter nest them.
bool holds_settings(const Json& value) {
  constexpr std::array keys{"effort",      "num_ctx", "num_predict", "seed",
                            "temperature", "top_k",   "top_p"};
  return std::ranges::any_of(keys, [&](const char* key) { return value.contains(key); });
}

void drop_own_columns(Json& row) {
  const bool asks_for_json = member_or_null(row, "format") == "json" ||
                             member_or_null(row, "format").contains("properties");
  for (const std::string key : own_columns) {
    const bool is_setting = (key == "format" && asks_for_json) ||
                            (key == "options" && holds_settings(member_or_null(row, key)));
    if (!is_setting) row.erase(key);
  }
  for (const char* key : own_columns_or_switches) {
    const Json& value = member_or_null(row, key);
    if (!value.is_boolean() && !holds_settings(value)) row.erase(key);
  }
}

chat::Request read_as_server(const Json& row) {
  try {
    return serve::openai::read_chat_request(row.dump()).request;
  } catch (const chat::Error& error) {
    if (error.kind() != chat::ErrorKind::unsupported) throw;
    throw InputError("{}. If it is a column of your own, rename it", error.what());
  }
}

void refuse_unapplied(const chat::Request& request, bool is_raw) {
  const ChatInputs& inputs = std::get<chat::Conversation>(request.input).inputs;
  const chat::ReplyOptions& options = request.options;
  const auto refuse_if = [](bool is_set, std::string_view key, std::string_view remedy) {
    if (is_set) throw InputError(R"("{}" is not applied to this line; {})", key, remedy);
  };
  constexpr std::string_view use_server = "leave it out, or use `shardlm serve`";
  refuse_if(options.choices > 1, "n", "give the line once for each reply");
  refuse_if(options.top_logprobs > 0, "top_logprobs", use_server);
  refuse_if(inputs.tools != nullptr && !inputs.tools->empty(), "tools", use_server);
  refuse_if(inputs.tool_choice != nullptr && *inputs.tool_choice != "none" &&
                *inputs.tool_choice != "auto",
            "tool_choice", use_server);
  refuse_if(inputs.continue_final_message != Continued::nothing, "continue_final_message",
            use_server);
  refuse_if(!inputs.add_generation_prompt, "add_generation_prompt", use_server);
  if (!is_raw) return;
  constexpr std::string_view use_messages = R"(it needs "messages", or --chat)";
  refuse_if(inputs.reasoning_effort.has_value(), "reasoning_effort", use_messages);
  refuse_if(inputs.chat_template_kwargs != nullptr, "chat_template_kwargs", use_messages);
  refuse_if(options.thought_budget.has_value(), "thinking_token_budget", use_messages);
}

// `options` were read from `row`.
void fill_in(chat::ReplyOptions& options, const Json& row, const ReplySettings& defaults) {
  const auto lacks = [&](const char* key) { return find_member(row, key) == nullptr; };
  if (!options.max_tokens) options.max_tokens = defaults.max_tokens;
  if (!options.temperature) options.temperature = defaults.temperature;
  if (!options.top_k) options.top_k = defaults.top_k;
  if (!options.top_p) options.top_p = defaults.top_p;
  if (!options.min_p) options.min_p = defaults.min_p;
  if (!options.repetition_penalty) options.repetition_penalty = defaults.repetition_penalty;
  if (!options.seed) options.seed = defaults.seed;
  if (lacks("presence_penalty")) options.presence_penalty = defaults.presence_penalty;
  if (lacks("frequency_penalty")) options.frequency_penalty = defaults.frequency_penalty;
  if (lacks("stop")) options.stop_strings = defaults.stop_strings;
  if (lacks("ignore_eos")) options.ignore_eos = defaults.ignore_eos;
}

}  // namespace

chat::Request request_for_prompt(chat::Prompt prompt, const Defaults& defaults) {
  const auto* text = std::get_if<std::string>(&prompt);
  if (text == nullptr || !defaults.is_chat) {
    return {chat::RawPrompts{.prompts = {std::move(prompt)}}, {defaults.reply}};
  }
  auto messages =
      std::make_shared<const Json>(messages_json(std::array{ChatMessage{"user", *text}}));
  return {chat::Conversation{{.messages = messages.get()}, messages}, {defaults.reply}};
}

chat::Request read_line_request(Json row, const Defaults& defaults) {
  const std::string key = prompt_key_of(row);
  refuse_system_column(row);
  drop_own_columns(row);
  std::optional<chat::Input> raw;
  if (key != "messages") {
    chat::Request plain = request_for_prompt(raw_prompt_of(row[key], key), defaults);
    row.erase(key);
    if (row.empty()) return plain;
    const auto* conversation = std::get_if<chat::Conversation>(&plain.input);
    row["messages"] = conversation != nullptr ? *conversation->inputs.messages : Json::array();
    if (conversation == nullptr) raw = std::move(plain.input);
  }
  chat::Request request = read_as_server(row);
  refuse_unapplied(request, raw.has_value());
  fill_in(request.options, row, defaults.reply);
  if (raw) request.input = std::move(*raw);
  return request;
}

std::string spelled_id(std::string_view text, const Json& row) {
  const auto member = row.find("id");
  if (member == row.end()) return "";
  // The row's own colons and commas part its keys and values.
  const int64_t wanted_part = (2 * std::distance(row.begin(), member)) + 1;
  std::string id;
  int64_t part = 0;
  int depth = 0;
  bool is_in_string = false;
  bool is_escaped = false;
  for (const char byte : text.substr(1, text.size() - 2)) {
    if (is_in_string) {
      is_in_string = is_escaped || byte != '"';
      is_escaped = !is_escaped && byte == '\\';
    } else if (depth == 0 && (byte == ':' || byte == ',')) {
      if (++part > wanted_part) break;
      continue;
    } else if (is_white_space(byte)) {
      continue;
    } else {
      is_in_string = byte == '"';
      if (byte == '{' || byte == '[') ++depth;
      if (byte == '}' || byte == ']') --depth;
    }
    if (part == wanted_part) id += byte;
  }
  return id;
}

}  // namespace shardlm::batch
