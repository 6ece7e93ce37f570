// A model's parameters with a saved LoRA adapter: beside them for inference, or merged into them.
#pragma once

#include <filesystem>
#include <memory>

#include "model/adapters/adapter_config.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

// Both throw as open_adapter_factors does.

// Sets the spec's Parameter::adapter_rank. The result also has the `a` and `b` of lora_module_of,
// in f32, and `b` times the adapter's scale.
std::unique_ptr<ParameterSource> attach_adapter(std::unique_ptr<ParameterSource> base,
                                                ModelSpec& spec,
                                                const std::filesystem::path& folder);

// An adapted weight comes merged, in f32, and a row has the same bits whichever rows are read with
// it.
std::unique_ptr<ParameterSource> merge_adapter(std::unique_ptr<ParameterSource> base,
                                               const ModelSpec& spec,
                                               const std::filesystem::path& folder);

}  // namespace shardlm
