// Reads a batch of prompts from JSON Lines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "formats/json/json_file.h"

namespace shardlm {

// A line's "prompt", "prompt_ids" or "messages".
using FilePrompt =
    std::variant<std::string, std::vector<int32_t>, std::reference_wrapper<const Json>>;

// Calls `take` for each line that is not blank. An InputError, also one from `take`, names the file
// and the line.
void read_prompt_file(const std::filesystem::path& path,
                      const std::function<void(const FilePrompt&)>& take);

}  // namespace shardlm
