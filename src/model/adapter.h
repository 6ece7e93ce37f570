// A saved LoRA adapter, merged into a model's weights as they are read.
#pragma once

#include <filesystem>
#include <memory>

#include "model/parameter_source.h"

namespace shardlm {

// An adapted weight comes in f32, and a row has the same bits whichever rows are read with it.
// Throws InputError for an adapter that does not fit the model, or that is more than plain LoRA.
std::unique_ptr<ParameterSource> with_adapter(std::unique_ptr<ParameterSource> base,
                                              const ModelSpec& spec,
                                              const std::filesystem::path& folder);

// Throws InputError, with what to type instead, if the folder holds an adapter and no model.
void refuse_adapter_as_model(const std::filesystem::path& folder);

}  // namespace shardlm
