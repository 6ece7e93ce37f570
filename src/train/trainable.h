// A model and a run's settings, as training on some device takes them.
#pragma once

#include <filesystem>
#include <memory>

#include "model/parameters/parameter_source.h"
#include "train/settings.h"

namespace shardlm {

struct BaseModel {
  // With the settings' adapter and formats.
  ModelSpec spec;
  std::unique_ptr<ParameterSource> parameters;
};

// The checkpoint's, or those from scratch. It gives the spec's n-gram tables theirs too.
std::unique_ptr<ParameterSource> open_starting_values(const std::filesystem::path& folder,
                                                      const TrainSettings& settings,
                                                      ModelSpec& spec);

// The settings have been through settle_for_device(). The second needs no weights.
BaseModel open_base_model(const std::filesystem::path& folder, const TrainSettings& settings);
ModelSpec read_training_spec(const std::filesystem::path& folder, const TrainSettings& settings);

// Decides what was left to the device. Throws InputError for what a GPU cannot do.
TrainSettings settle_for_device(TrainSettings settings, const ModelSpec& spec, bool on_host);

}  // namespace shardlm
