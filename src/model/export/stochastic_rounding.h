// Rounds a 16-bit model that has small changes added, such as a merged adapter's, back to bf16. The
// nearest value would mostly be the weight from before the change.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// Set in the config.json of a model that was saved in f32, from a base of 16 bits.
constexpr std::string_view stochastic_rounding_key = "shardlm_stochastic_rounding";

bool needs_stochastic_rounding(const std::filesystem::path& model_folder);

// Each value of an f32 matrix goes to one of its two neighbours in bf16, with the odds that keep
// the mean. The choice depends on the value and its place alone.
std::unique_ptr<ParameterSource> rounded_stochastically(std::unique_ptr<ParameterSource> source);

// Does that to some f32 values of the tensor of that name.
void round_stochastically(std::string_view tensor, int64_t first_element,
                          std::span<std::byte> values);

}  // namespace shardlm
