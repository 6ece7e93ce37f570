#include "formats/data/columns.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

enum class Meaning : uint8_t {
  question,
  answer,
  // An answer only beside a lone text.
  derived_text,
  text,
  reasoning,
  label,
  preference,
  weight,
  mask,
  tools,
  media
};

constexpr auto readable_columns = std::to_array<std::string_view>(
    {"text", "prompt", "completion", "messages", "conversations", "instruction", "input", "output",
     "history", "system", "tools", "input_ids", "labels", "attention_mask", "completion_mask",
     "assistant_masks", "loss_mask", "chosen", "rejected"});

std::optional<Meaning> meaning_of(std::string_view name) {
  using enum Meaning;
  static const std::map<Meaning, std::vector<std::string_view>> names{
      {question,
       {"prompt", "instruction", "input", "inputs", "question", "query", "context", "documents",
        "system", "system_prompt", "system_message", "history", "messages", "conversations",
        "chat_history", "instructions", "system_instruction", "contexts", "choices"}},
      {answer,
       {"completion", "output", "outputs", "response", "answer", "answers", "reply", "target",
        "targets", "chosen"}},
      {derived_text, {"summary", "translation", "solution"}},
      {text, {"text"}},
      {reasoning,
       {"reasoning", "reasoning_content", "thinking", "thought", "thoughts", "cot",
        "chain_of_thought"}},
      {label, {"label", "labels", "label_text", "kto_tag"}},
      {preference, {"rejected", "rejected_response"}},
      {weight, {"weight", "sample_weight", "loss_weight"}},
      {mask,
       {"input_ids", "mask", "weights", "loss_weights", "position_ids", "seq_lengths", "prompt_len",
        "prompt_length", "label_ids", "target_ids", "output_ids", "completion_ids",
        "response_ids"}},
      {tools, {"tools", "functions", "tool_calls", "chat_template_kwargs"}},
      {media, {"image", "images", "image_url", "audio", "audios", "video", "videos"}}};
  for (const auto& [meaning, list] : names) {
    if (std::ranges::find(list, name) != list.end()) return meaning;
  }
  const bool is_mask = name.ends_with("_mask") || name.ends_with("_masks");
  return is_mask && name != "special_tokens_mask" ? std::optional(mask) : std::nullopt;
}

// As a cell of CSV would have it.
std::string scalar_text(const Json& value) {
  return value.is_string() ? std::string(trim(value.get_ref<const std::string&>())) : value.dump();
}

bool says_nothing(const Json& value) {
  if (value.is_structured()) return value.empty();
  const std::string text = scalar_text(value);
  return text.empty() || text == "[]" || text == "{}";
}

// What a column says: its own text, or that of its messages. Parsing has limited the depth.
void collect_texts(const Json& value, bool replies_only, std::vector<std::string>& texts) {
  const auto* encoded = value.get_ptr<const std::string*>();
  if (encoded != nullptr && encoded->starts_with("[{") && Json::accept(*encoded)) {
    collect_texts(parse_json(*encoded, "a list"), replies_only, texts);
  } else if (value.is_primitive()) {
    if (!value.is_null()) texts.push_back(scalar_text(value));
  } else {
    const Json& speaker = member_or_null(value, value.contains("role") ? "role" : "from");
    if (replies_only && (speaker == "user" || speaker == "human" || speaker == "system")) return;
    for (const auto& [key, member] : value.items()) {
      if (key != "role" && key != "from") collect_texts(member, replies_only, texts);
    }
  }
}

bool is_among(const Json& value, bool replies_only, std::span<const std::string> known) {
  const std::string all = fmt::format("{}", fmt::join(known, "\n"));
  std::vector<std::string> texts;
  collect_texts(value, replies_only, texts);
  return std::ranges::all_of(
      texts, [&](const std::string& text) { return all.find(text) != std::string::npos; });
}

bool counts_from_zero(const Json& list) {
  int64_t expected = 0;
  return list.is_array() &&
         std::ranges::all_of(list, [&](const Json& item) { return item == expected++; });
}

class UnreadColumns {
 public:
  UnreadColumns(const Json& row, std::span<const std::string_view> read)
      : row_(row), read_(read), kind_(read.front()) {}

  void check() const {
    for (const auto& [name, value] : row_.items()) {
      if (is_read(name) || says_nothing(value) || is_harmless(name, value)) continue;
      throw InputError(R"({}. To learn the row without it, add --ignore-columns {})",
                       describe(printable(name), *meaning_of(name)), printable(name));
    }
  }

 private:
  bool is_read(std::string_view name) const { return std::ranges::count(read_, name) > 0; }

  bool is_harmless(const std::string& name, const Json& value) const {
    // Rows of ids often keep what they were made from.
    const bool is_source = kind_ == "input_ids";
    switch (*meaning_of(name)) {
      case Meaning::question:
        return is_source || is_copy(value, /*replies_only=*/false);
      case Meaning::answer:
      case Meaning::reasoning:
        return is_source || is_copy(value, /*replies_only=*/true);
      case Meaning::derived_text:
        return kind_ != "text" || is_copy(value, /*replies_only=*/true);
      case Meaning::text:
        return is_rendering(value);
      case Meaning::label:
        // In feedback on replies, this marks a good one.
        return kind_ != "text" && lower_case(scalar_text(value)) == "true";
      case Meaning::weight:
        return scalar_text(value) == "1" || scalar_text(value) == "1.0";
      case Meaning::mask:
        return name == "position_ids" && counts_from_zero(value);
      case Meaning::tools:
        return is_source;
      case Meaning::preference:
      case Meaning::media:
        break;
    }
    return false;
  }

  bool is_copy(const Json& value, bool replies_only) const {
    // An answer may occur in its question, so a text must be made of both.
    if (kind_ == "text" && !(has(Meaning::question) && has(Meaning::answer))) return false;
    std::vector<std::string> known;
    for (const std::string_view name : read_) {
      const bool is_chat = name == "messages" || name == "conversations";
      if (replies_only && !is_chat && meaning_of(name) == Meaning::question) continue;
      collect_texts(member_or_null(row_, name), replies_only, known);
    }
    return is_among(value, replies_only, known);
  }

  // Data sets often have each row once more as one text. But beside a bare instruction or prompt, a
  // text may be what that is about.
  bool is_rendering(const Json& value) const {
    const std::string* reply = find_string(row_, kind_ == "prompt" ? "completion" : "output");
    const Json* input = find_member(row_, "input");
    if ((kind_ != "prompt" && kind_ != "instruction") || reply == nullptr ||
        (input != nullptr && !says_nothing(*input))) {
      return true;
    }
    const std::string text = scalar_text(value);
    const auto holds = [&](std::string_view part) { return text.find(part) != std::string::npos; };
    return (holds(trim(*reply)) && holds(scalar_text(row_.at(kind_)))) ||
           is_copy(value, /*replies_only=*/false);
  }

  bool has(Meaning meaning) const {
    return std::ranges::any_of(row_.get_ref<const Json::object_t&>(), [&](const auto& column) {
      return meaning_of(column.first) == meaning && !says_nothing(column.second);
    });
  }

  std::string describe(const std::string& name, Meaning meaning) const {
    using enum Meaning;
    const bool may_answer = meaning == answer || meaning == derived_text || meaning == label;
    if (kind_ == "text" && may_answer) {
      return fmt::format(
          R"("text" beside "{0}" is ambiguous. To learn "{0}" as the answer to the text, add )"
          "--columns prompt=text,completion={0}",
          name);
    }
    if (meaning == label && kind_ == "chosen") {
      return fmt::format(R"("{}" grades this pair, but "chosen" is always learned as the better)",
                         name);
    }
    if (meaning == label || meaning == preference) {
      return fmt::format(
          R"("{}" grades or ranks this row, but every reply is learned as a good one. Keep only )"
          R"(the rows and replies to imitate, or name a pair's "chosen" and "rejected" with )"
          "--columns",
          name);
    }
    if (meaning == weight) {
      return fmt::format(R"("{}" is not 1, but all rows weigh the same. Remove or repeat rows)",
                         name);
    }
    if (meaning == media)
      return fmt::format(R"(this row has "{}", but only text is learned)", name);
    if (meaning == mask) {
      return fmt::format(
          R"("{}" is not applied. Give each sequence a row of "input_ids", and mark its targets )"
          R"(with "labels" or "completion_mask")",
          name);
    }
    return fmt::format(
        R"(a row of "{}" has no place for "{}". Move it into the row's text or messages, or say )"
        "what it is with --columns",
        kind_, name);
  }

  const Json& row_;
  std::span<const std::string_view> read_;
  std::string_view kind_;
};

}  // namespace

void ColumnChoices::rename(std::string_view theirs, std::string_view ours) {
  const std::string target = column_name(ours);
  if (std::ranges::find(readable_columns, target) == readable_columns.end()) {
    throw InputError("'{}' is none of the columns that are read: {}", ours,
                     fmt::join(readable_columns, ", "));
  }
  const auto [entry, is_new] = renamed.emplace(column_name(theirs), target);
  if (!is_new && entry->second != target) {
    throw InputError("'{}' cannot be both {} and {}", theirs, entry->second, target);
  }
}

std::string_view ColumnChoices::read_as(std::string_view name) const {
  if (const auto found = renamed.find(name); found != renamed.end()) return found->second;
  return ignored.contains(name) ? std::string_view() : name;
}

std::string column_name(std::string_view spelled) {
  if (spelled.starts_with(utf8_byte_order_mark)) spelled.remove_prefix(utf8_byte_order_mark.size());
  return lower_case(trim(spelled));
}

bool has_meaning(std::string_view name) {
  return meaning_of(name).has_value();
}

Json select_columns(const Json& object, const ColumnChoices& choices) {
  Json row = Json::object();
  Json renamed = Json::object();
  for (const auto& [key, value] : object.items()) {
    const std::string theirs = column_name(key);
    const std::string_view ours = choices.read_as(theirs);
    if (value.is_null() || !has_meaning(ours)) continue;
    const bool is_renamed = choices.renamed.contains(theirs);
    Json& column = (is_renamed ? renamed : row)[ours];
    if (!column.is_null() && column != value) {
      throw InputError(R"(two columns are named "{}"; rename one)", printable(ours));
    }
    // A class or an answer is often a number.
    column = is_renamed && (value.is_number() || value.is_boolean()) ? Json(value.dump()) : value;
  }
  row.update(renamed);
  for (const char* alias : {"system_prompt", "system_message"}) {
    if (row.contains("system") || !row.contains(alias)) continue;
    row["system"] = Json(row[alias]);
    row.erase(alias);
  }
  return row;
}

bool is_copy_of(const Json& value, const Json& known) {
  std::vector<std::string> texts;
  collect_texts(known, /*replies_only=*/false, texts);
  return is_among(value, /*replies_only=*/false, texts);
}

void refuse_unread_columns(const Json& row, std::span<const std::string_view> read) {
  UnreadColumns(row, read).check();
}

}  // namespace shardlm
