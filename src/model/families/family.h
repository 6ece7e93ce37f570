// Turns a model's config.json into a ModelSpec.
#pragma once

#include <filesystem>

#include "model/spec.h"

namespace shardlm {

// Throws InputError for an unknown family, or a value that would change the result and is not
// implemented.
ModelSpec read_model_spec(const std::filesystem::path& folder);

// That model with its multi-token prediction head, if its family has one that we know. The weights
// may still lack it.
ModelSpec add_prediction_head(const std::filesystem::path& folder, ModelSpec spec);

// Whether the folder has a drafter that runs only inside its model.
bool is_assistant(const std::filesystem::path& folder);
// As read_model_spec, but an assistant passes too, with an empty spec.
ModelSpec vet_model_or_assistant(const std::filesystem::path& folder);
// The model with the drafter of that folder. Throws InputError if it was made for another.
ModelSpec add_assistant(const std::filesystem::path& folder, ModelSpec spec);

}  // namespace shardlm
