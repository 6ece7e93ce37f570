// Tells models apart, wherever their folders are.
#pragma once

#include <string>

#include "model/adapters/lora.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

// The family, the size, and a checksum of the config and of each parameter's first row, but of
// only two experts in each layer, and of the ends of any n-gram table's shards. Checkpoints store
// this text, so it must stay as it is.
std::string describe_model(const ModelSpec& spec, const ParameterSource& base);

// The same with a few more rows of each parameter and of its adapter, for ranks to compare their
// copies.
std::string describe_copy(const ModelSpec& spec, const ParameterSource& parameters);

// A checksum of the scales and all the values of the adapter to start from, or "none".
std::string describe_starting_adapter(ModelSpec spec, const LoraSettings& lora);

}  // namespace shardlm
