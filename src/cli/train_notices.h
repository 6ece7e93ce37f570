// What a user should know before training a model, though it does not stop the run.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "train/data/data_settings.h"

namespace shardlm {

std::vector<std::string> training_notices(const std::filesystem::path& model_folder,
                                          const RowSettings& rows);

}  // namespace shardlm
