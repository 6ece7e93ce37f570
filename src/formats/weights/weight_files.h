// Finds a model folder's weights: model.safetensors, or the shards that an index names.
#pragma once

#include <filesystem>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/weights/safetensors.h"

namespace shardlm {

// Leaves out the parts that are skipped, and needs no shard that holds nothing else.
// Throws InputError if there are none, or a file is damaged, or the index and its shards disagree.
// With `name_endings`, it opens only the shards to which the index assigns such a name.
TensorTable open_weight_files(const std::filesystem::path& folder,
                              std::span<const std::string_view> name_endings = {});

// The tensors of a multi-token prediction head, which is one of those parts.
TensorTable open_prediction_head_files(const std::filesystem::path& folder);

// The files that these two read, or a GGUF file's parts.
std::vector<std::filesystem::path> list_weight_files(const std::filesystem::path& folder);

// What the first leaves out, as skipped_part_of names them.
std::set<std::string_view> list_skipped_parts(const std::filesystem::path& folder);

// The names of the shards that each needs, as an index spells them: they may lead anywhere.
std::set<std::string> list_shards(const std::filesystem::path& index);
std::set<std::string> list_prediction_head_shards(const std::filesystem::path& index);

// Throws InputError, with what to name instead, if the folder holds a GGUF file.
void refuse_gguf_folder(const std::filesystem::path& folder);

}  // namespace shardlm
