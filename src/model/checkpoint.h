// What a checkpoint says about a model that its config does not.
#pragma once

#include <filesystem>
#include <string_view>

#include "model/spec.h"

namespace shardlm {

constexpr std::string_view head_name = "lm_head.weight";

// Whether the folder's weights hold both the embedding and a head with other values. transformers
// then leaves the two untied, whatever the config says. False if there are no readable weights.
bool stores_distinct_head(const std::filesystem::path& folder, const ModelSpec& spec);

}  // namespace shardlm
