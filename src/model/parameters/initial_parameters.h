// The seeded f32 values that training starts from. A row is the same whichever rank asks for it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// Distributed as transformers initializes the model of that folder's config.json.
std::unique_ptr<ParameterSource> initial_parameters(const std::filesystem::path& folder,
                                                    const ModelSpec& spec, uint64_t seed);

// For each LoraModule's `a` and `b`, distributed as PEFT initializes them.
std::unique_ptr<ParameterSource> initial_adapter_parameters(uint64_t seed);

}  // namespace shardlm
