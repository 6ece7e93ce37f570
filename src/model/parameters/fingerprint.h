// Tells models apart, wherever their folders are.
#pragma once

#include <string>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// The family, the size, and a checksum of the config and of each parameter's first row, but of
// only two experts in each layer. Checkpoints store this text, so it must stay as it is.
std::string describe_model(const ModelSpec& spec, const ParameterSource& base);

// The same with a few more rows of each parameter and of its adapter, for ranks to compare their
// copies.
std::string describe_copy(const ModelSpec& spec, const ParameterSource& parameters);

}  // namespace shardlm
