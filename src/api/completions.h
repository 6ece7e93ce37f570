// Runs a caller's prompts to their end, and gives every rank the results.
#pragma once

#include <vector>

#include "api/loaded_model.h"

namespace shardlm::v1 {

// Collective. The decoder must have no sequences, and has none afterwards.
std::vector<Completion> complete(LoadedModel& model, const std::vector<TokenIds>& prompts,
                                 const GenerateSettings& settings);

}  // namespace shardlm::v1
