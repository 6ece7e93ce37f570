// What the check of a data set found. A copy beside the checkpoints spares a resumed run the check.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "train/data/dataset.h"

namespace shardlm {

struct DataSummary {
  // Of everything that changes the tokens.
  uint64_t key = 0;
  // As Dataset::count_passage() gave them.
  std::vector<int32_t> passage_tokens;
  std::vector<RowSummary> rows;
};

// It covers the data's text, the settings, the tokenizer, the template and this very program.
uint64_t summary_key(const Dataset& data, const std::filesystem::path& model_folder,
                     const ModelSpec& spec, const RowSettings& settings);

std::filesystem::path summary_file_in(const std::filesystem::path& output, DataUse use);

// Throws WriteError.
void write_summary(const std::filesystem::path& file, const DataSummary& summary);

// Unset if the file is missing, damaged, or has another key.
std::optional<DataSummary> read_summary(const std::filesystem::path& file, uint64_t key);

}  // namespace shardlm
