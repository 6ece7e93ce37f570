// What the ranks settle before any of them loads its weights.
#pragma once

#include "infer/tp_decoder.h"

namespace shardlm {

// Throws InputError if that kind of device cannot run the model's layers.
void check_device_runs(const ModelSpec& spec, bool on_host);

// These two are collective, and throw InputError on every rank alike.

// Checks that all have the same model and settings and can run them, and returns this rank's place.
Partition agree_on_partition(const Device& device, Communicator& communicator,
                             const ModelSpec& spec, const ParameterSource& parameters,
                             const DecoderSettings& settings);

// Ranks that draw on one memory share its budget, and all take the smallest cache among them.
CacheSize agree_on_cache(const Device& device, Communicator& communicator, const ModelSpec& spec,
                         const DecoderSettings& settings);

}  // namespace shardlm
