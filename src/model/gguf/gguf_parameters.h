// A GGUF file's tensors as a model's parameters.
#pragma once

#include <filesystem>
#include <memory>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// Of the model's own parameters, or of its prediction head's. Throws InputError unless the file
// holds each in its shape.
std::unique_ptr<ParameterSource> open_gguf_parameters(const std::filesystem::path& file,
                                                      const ModelSpec& spec, bool of_head);

// Gives each matrix the format that holds the file's own values, and returns the one that most
// weights have. It needs only the header. The matrices are the model's, or its prediction head's.
WeightFormat keep_gguf_formats(const std::filesystem::path& file, ModelSpec& spec,
                               bool of_head = false);

}  // namespace shardlm
