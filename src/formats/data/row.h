// The kinds of row that training data comes in, told apart by their columns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "formats/data/columns.h"
#include "formats/json/json_file.h"

namespace shardlm {

constexpr int32_t ignored_label = -100;

// Without padding. There is at least one id, and a label for each.
struct IdsRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  // Whether a column such as completion_mask has left any token out of the loss.
  bool is_masked = false;
};

// A row of `text` has an empty prompt.
struct TextRow {
  std::string prompt;
  std::string completion;
};

struct ChatRow {
  // A reply with a "weight" of 0 is not to be learned.
  std::shared_ptr<const Json> messages;
  // May be null.
  std::shared_ptr<const Json> tools;
  // The same row for a model with no chat template, if it has such a form.
  std::optional<TextRow> as_text;
};

// A prompt with a better and a worse completion.
struct TextPair {
  std::string prompt;
  // The chosen one, then the rejected.
  std::array<std::string, 2> completions;
};

struct ChatPair {
  // The chosen conversation, then the rejected. Both start with the prompt.
  std::array<ChatRow, 2> sides;
  // At least 1.
  size_t prompt_messages = 0;
};

using DataRow = std::variant<IdsRow, TextRow, ChatRow, TextPair, ChatPair>;

inline bool is_pair(const DataRow& row) {
  return std::holds_alternative<TextPair>(row) || std::holds_alternative<ChatPair>(row);
}

// Throws InputError, which does not name the file.
DataRow read_data_row(const Json& object, const ColumnChoices& choices = {});

bool names_a_kind_of_row(std::span<const std::string> columns);

constexpr std::string_view kinds_of_row =
    R"("text", "prompt" and "completion", "messages", "conversations", "instruction" and )"
    R"("output", "chosen" and "rejected", or "input_ids")";
constexpr std::string_view other_names_advice =
    "Columns of other names need a flag like --columns prompt=question,completion=answer";

}  // namespace shardlm
