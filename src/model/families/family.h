// Turns a model's config.json into a ModelSpec.
#pragma once

#include <filesystem>

#include "model/spec.h"

namespace shardlm {

// Throws InputError for an unknown family, or a value that would change the result and is not
// implemented.
ModelSpec read_model_spec(const std::filesystem::path& folder);

}  // namespace shardlm
