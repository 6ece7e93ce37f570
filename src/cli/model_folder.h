// How every subcommand turns --model into a folder.
#pragma once

#include <filesystem>
#include <string>

#include "formats/hub/hub.h"

namespace shardlm {

// Downloads what is missing, with progress on standard error, but no weights for a model that we
// cannot run. It needs no MPI, and any number of ranks may call it at once.
std::filesystem::path model_folder(const std::string& model, ModelFiles files = ModelFiles::all);

// Likewise, but no weights for a model that we cannot train.
std::filesystem::path trainable_model_folder(const std::string& model,
                                             ModelFiles files = ModelFiles::all);

}  // namespace shardlm
