// A model's parameters with an adapter: beside them for inference, merged into them, or to train.
// Each function takes the parameters that were opened for `spec`, changes the spec as
// open_adapter() does, and throws as that does.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>

#include "model/adapters/adapter_config.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

// For a model in that format. Enters it in the spec as adapter 0. The result also has the `a` and
// `b` of attached_module_of(), in f32, and `b` times the adapter's scale. DoRA's gains are in `b`
// and in the weight.
std::unique_ptr<ParameterSource> attach_adapter(std::unique_ptr<ParameterSource> base,
                                                ModelSpec& spec, WeightFormat format,
                                                const std::filesystem::path& folder);

// Likewise as the next of several adapters, which share the base. So it throws InputError for one
// that would change the base's own weights.
std::unique_ptr<ParameterSource> attach_shared_adapter(std::unique_ptr<ParameterSource> base,
                                                       ModelSpec& spec,
                                                       const std::filesystem::path& folder);

// An adapted weight comes merged, in f32, and a row has the same bits whichever rows are read with
// it.
std::unique_ptr<ParameterSource> merge_adapter(std::unique_ptr<ParameterSource> base,
                                               ModelSpec& spec,
                                               const std::filesystem::path& folder);

// What the factors are trained on, with all that an adapter to start from has whole. It changes the
// spec as fit_to_adapter() does.
std::unique_ptr<ParameterSource> base_for_adapter(std::unique_ptr<ParameterSource> base,
                                                  ModelSpec& spec, const LoraSettings& settings);

// What the AdapterPlan's factors and saved parameters start from, in f32. `base` is the result of
// base_for_adapter(), and must outlive this one.
std::unique_ptr<ParameterSource> adapter_starting_values(const ParameterSource& base,
                                                         const ModelSpec& spec,
                                                         const LoraSettings& settings,
                                                         uint64_t seed);

}  // namespace shardlm
