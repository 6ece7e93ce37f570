// Which of a repository's files are GGUF models, and the tags that name them.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "formats/hub/cache.h"

namespace shardlm {

// Only the first of several parts, and no projector, draft head or importance matrix.
std::vector<std::string> models_among(std::vector<std::string> files);
// From a file with a name on each line.
std::vector<std::string> read_listed_models(const std::filesystem::path& list);

// "Q4_K_M" of model-Q4_K_M.gguf. Unsloth's dynamic files have "UD-" as a part of theirs.
std::string tag_of(const std::string& file);
// Whether `tag` is the file's whole tag, in any case, or its name.
bool is_named_by(const std::string& file, const std::string& tag);
std::string describe_tags(const std::vector<std::string>& models);

// The end of a tag will do here. Throws InputError unless just one of `models` fits.
std::string choose_gguf(const HubName& name, const std::vector<std::string>& models);

std::vector<std::string> parts_of(const std::string& first);

}  // namespace shardlm
