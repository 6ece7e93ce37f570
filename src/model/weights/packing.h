// Reads a rank's rows of the parameters, and stores them where a WeightLayout says.
#pragma once

#include "base/progress.h"
#include "device/device.h"
#include "model/weights/column_scales.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

// Column scales are guessed from the weights, unless their inputs have been measured.
void pack_weights(Queue& queue, const ModelSpec& spec, const ParameterSource& source,
                  const WeightLayout& layout, const InputSizes& inputs = {},
                  const OnProgress& on_progress = {});

// Packs the matrices whose inputs have been measured again, with column scales to suit those.
void repack_weights(Queue& queue, const ModelSpec& spec, const ParameterSource& source,
                    const WeightLayout& layout, const InputSizes& inputs,
                    const OnProgress& on_progress);

}  // namespace shardlm
