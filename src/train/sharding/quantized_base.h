// The quantized matrices of a frozen model, which have the very values that inference gives them.
#pragma once

#include <map>
#include <vector>

#include "comm/communicator.h"
#include "model/weights/packing.h"
#include "train/sharding/shard_layout.h"

namespace shardlm {

// InputSizes, by the first of the parameters that share them.
using MeasuredInputs = std::map<ParameterId, std::vector<float>>;

// Collective. For a while the ranks hold the model as inference cuts it. Empty unless the format is
// one that is calibrated.
MeasuredInputs calibrate_base(Communicator& communicator, Device& device, Queue& queue,
                              const Partition& partition, const ModelSpec& spec,
                              WeightFormat format, const ParameterSource& source,
                              const OnProgress& on_progress);

// Fills the buffer's kept elements. `matrices` points into its weights, which must be in the host's
// memory.
void load_quantized(Queue& queue, const FlatBuffer& buffer, WeightLayout matrices,
                    const ModelSpec& spec, const ParameterSource& source,
                    const MeasuredInputs& measured);

}  // namespace shardlm
