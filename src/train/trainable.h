// Which models can be trained.
#pragma once

#include <filesystem>

#include "model/spec.h"

namespace shardlm {

// As read_model_spec, but throws an InputError for a model whose layers have no gradients here.
ModelSpec read_trainable_spec(const std::filesystem::path& folder);

}  // namespace shardlm
