// Adds a LoRA adapter to its model's weights, and saves them as a whole model.
#pragma once

#include <filesystem>

#include "runtime/model.h"

namespace shardlm {

// `settings` has an adapter, and its `weights` are the type to save. Throws InputError.
void save_merged_model(const ModelSettings& settings, const std::filesystem::path& output,
                       bool overwrite, const Console& console);

}  // namespace shardlm
