// What a checkpoint says about a model that its config does not.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "model/spec.h"

namespace shardlm {

constexpr std::string_view head_name = "lm_head.weight";

struct StoredEmbedding {
  std::optional<DType> dtype;
  // The config ties the head, but the weights hold one with other values. transformers then
  // leaves the two untied.
  bool has_distinct_head = false;
};

// Says nothing if there are no readable weights.
StoredEmbedding inspect_embedding(const std::filesystem::path& folder, const ModelSpec& spec);

}  // namespace shardlm
