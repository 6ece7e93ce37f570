// Brings a rank's weights onto its device: from the weight cache, or else packed and calibrated.
#pragma once

#include "infer/calibration.h"
#include "model/weights/weight_cache.h"

namespace shardlm {

// Collective. It takes a few MiB beyond the weights themselves, and to calibrate them a page of the
// KV cache for each of a few sequences. A cache is only for the host's memory, and may be null.
ResidentWeights load_weights(const RankPlace& place, const ModelSpec& spec,
                             const ParameterSource& source, WeightFormat format,
                             const WeightCache* cache, const OnProgress& on_progress = {});

}  // namespace shardlm
