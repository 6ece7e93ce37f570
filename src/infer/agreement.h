// What the ranks settle before any of them loads its weights.
#pragma once

#include "infer/tp_decoder.h"

namespace shardlm {

// Collective. Returns how many KV pages every rank has room for. Throws InputError on every rank if
// they differ in model or settings, or if one has too little memory.
int64_t agree_on_model(const Device& device, Communicator& communicator, const ModelSpec& spec,
                       const ParameterSource& parameters, const DecoderSettings& settings);

}  // namespace shardlm
