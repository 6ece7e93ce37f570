// Chooses a quantized matrix's Matrix::column_scales from the weights alone. The choice is the same
// on every rank, whichever rows it holds.
#pragma once

#include <span>
#include <vector>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// A norm's weights tell how large its outputs are.
std::vector<float> column_scales_after_norm(const ParameterSource& source,
                                            const Parameter& norm_weight);

// Training leaves small weights in the columns whose inputs are large. The matrices take one input,
// and only a sample of their rows is read.
std::vector<float> column_scales_of_weights(const ParameterSource& source, const ModelSpec& spec,
                                            std::span<const ParameterId> matrices);

}  // namespace shardlm
