// What a checkpoint says about a model that its config does not.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/spec.h"

namespace shardlm {

constexpr std::string_view head_name = "lm_head.weight";

// The shape of the tensor that holds the parameter, and any that are fused with it.
std::vector<int64_t> stored_shape(const Parameter& parameter);
// Likewise of the tensor that stacks it with the other experts'.
std::vector<int64_t> stacked_shape(const Parameter& parameter, const StackedPlace& stack);
// "[3, 4]"
std::string describe_shape(std::span<const int64_t> shape);

// Gives the matrices that a folder has in MXFP4 that format. Returns whether there are any.
bool keep_mxfp4_experts(ModelSpec& spec);

struct StoredEmbedding {
  std::optional<DType> dtype;
  // The config ties the head, but the weights hold one with other values. transformers then
  // leaves the two untied.
  bool has_distinct_head = false;
};

// Says nothing if there are no readable weights, or of a GGUF file, whose config is made to fit.
StoredEmbedding inspect_embedding(const std::filesystem::path& folder, const ModelSpec& spec);

}  // namespace shardlm
