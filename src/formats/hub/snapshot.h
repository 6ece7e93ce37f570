// The files that make a snapshot a model that we can load.
#pragma once

#include <filesystem>
#include <set>
#include <string>

namespace shardlm {

constexpr const char* config_file = "config.json";
constexpr const char* weights_file = "model.safetensors";
constexpr const char* index_file = "model.safetensors.index.json";

// These two throw InputError if the index is damaged, or names a file outside its folder.
std::set<std::string> shards_named_by(const std::filesystem::path& index_path);
bool has_weights(const std::filesystem::path& snapshot);

}  // namespace shardlm
