// Chooses a quantized matrix's Matrix::column_scales, from the weights alone or with its inputs.
// The choice is the same on every rank, whichever rows it holds.
#pragma once

#include <map>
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

// Adds each value's share of the squares of them all, so that no row counts for more than another.
void add_square_shares(std::span<const float> row, std::span<float> sums);

// Those sums over some tokens' inputs to a matrix, by its Matrix::column_scales.
using InputSizes = std::map<const float*, std::vector<float>>;

// Those that leave the least error in the outputs, for inputs with such sums.
std::vector<float> column_scales_of_inputs(const ParameterSource& source, const ModelSpec& spec,
                                           std::span<const ParameterId> matrices,
                                           std::vector<float> input_sums);

}  // namespace shardlm
