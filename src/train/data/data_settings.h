// How a data file's rows become tokens, and tokens become batches.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "formats/data/columns.h"

namespace shardlm {

struct RowSettings {
  // Longer rows are cut. Unset: the model's context, at most 2,048.
  std::optional<int64_t> max_length;
  // A Jinja file that replaces the model's chat template.
  std::optional<std::filesystem::path> chat_template;
  ColumnChoices columns;
  // Text that goes through no chat template may spell control tokens.
  bool is_raw_text = false;
  // An adapter that is trained on, whose tokenizer and template replace the model's.
  std::optional<std::filesystem::path> adapter_folder;
};

struct BatchSettings {
  // The rows, or packs, of one update over all ranks.
  int64_t batch_size = 8;
  // Also seeds the weights that start out random.
  uint64_t seed = 42;
  bool shuffle = true;
  // Joins neighbouring rows up to the maximum length, and counts each such pack as one row.
  bool pack = false;
};

}  // namespace shardlm
