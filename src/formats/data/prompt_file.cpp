#include "formats/data/prompt_file.h"

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/data/columns.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

constexpr std::string_view blanks = " \t\r";

// Other fields, such as an id, are the user's own. These look as if they would change the reply.
constexpr std::array setting_keys{"max_tokens",
                                  "max_new_tokens",
                                  "max_completion_tokens",
                                  "temperature",
                                  "top_k",
                                  "top_p",
                                  "min_p",
                                  "seed",
                                  "repetition_penalty",
                                  "presence_penalty",
                                  "frequency_penalty",
                                  "logit_bias",
                                  "ignore_eos",
                                  "stop",
                                  "n",
                                  "tools",
                                  "tool_choice",
                                  "reasoning_effort",
                                  "add_generation_prompt",
                                  "continue_final_message",
                                  "response_format",
                                  "chat_template_kwargs"};

std::vector<int32_t> ids_of(const Json& list) {
  const auto is_id = [](const Json& id) {
    return id.is_number_unsigned() && id.get<uint64_t>() <= std::numeric_limits<int32_t>::max();
  };
  if (!list.is_array() || !std::ranges::all_of(list, is_id)) {
    throw InputError(R"("prompt_ids" must be a list of token ids, each a whole number from 0 up)");
  }
  return list.get<std::vector<int32_t>>();
}

FilePrompt prompt_of(const Json& row) {
  const auto has = [&](const char* key) { return find_member(row, key) != nullptr; };
  if (std::ranges::count_if(std::array{"prompt", "prompt_ids", "messages"}, has) != 1) {
    throw InputError(
        R"(each line must be an object with one of "prompt", "prompt_ids" and "messages")");
  }
  if (const auto* setting = std::ranges::find_if(setting_keys, has);
      setting != setting_keys.end()) {
    throw InputError(R"("{}" cannot be set for one line; remove it, or use a flag)", *setting);
  }
  for (const auto& [key, value] : row.items()) {
    const std::string name = column_name(key);
    const bool is_system = name == "system" || name == "system_prompt" || name == "system_message";
    if (!is_system || value.is_null() || value == Json("")) continue;
    throw InputError(R"("{}" is not applied; make it the first of the line's "messages", with the )"
                     R"(role "system")",
                     key);
  }
  if (has("messages")) return std::cref(row["messages"]);
  if (has("prompt_ids")) return ids_of(row["prompt_ids"]);
  if (!row["prompt"].is_string()) throw InputError(R"("prompt" must be a string)");
  return row["prompt"].get<std::string>();
}

}  // namespace

void read_prompt_file(const std::filesystem::path& path,
                      const std::function<void(const FilePrompt&)>& take) {
  const std::string text = read_text_file(path);
  // A lone carriage return ends lines only in a file that has no line feeds.
  const char separator = text.find('\n') == std::string::npos ? '\r' : '\n';
  bool has_prompt = false;
  for (size_t start = 0, number = 1; start < text.size(); ++number) {
    const size_t end = std::min(text.find(separator, start), text.size());
    const std::string_view line = std::string_view(text).substr(start, end - start);
    start = end + 1;
    if (line.find_first_not_of(blanks) == std::string_view::npos) continue;

    const std::string where = fmt::format("{}:{}", path.string(), number);
    const size_t first = line.find_first_not_of(blanks);
    if (line[first] == '[' || line.find_last_not_of(blanks) == first) {
      throw InputError("{}: each line must be an object, whole, as in JSON Lines", where);
    }
    const Json row = parse_json(line, where, DuplicateKeys::refuse);
    try {
      take(prompt_of(row));
    } catch (const InputError& error) {
      throw InputError("{}: {}", where, error.what());
    }
    has_prompt = true;
  }
  if (!has_prompt) throw InputError("{} holds no prompts", path.string());
}

}  // namespace shardlm
