// Finds a model folder's weights: model.safetensors, or the shards that an index names.
#pragma once

#include <filesystem>

#include "formats/safetensors.h"

namespace shardlm {

// Throws InputError if there are none, or a file is damaged, or the index and its shards disagree.
TensorTable open_weight_files(const std::filesystem::path& folder);

}  // namespace shardlm
