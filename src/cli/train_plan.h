// `plan` for a training strategy: each rank's memory, from the config alone.
#pragma once

#include <string>
#include <vector>

#include "model/spec.h"
#include "train/settings.h"

namespace shardlm {

// A table, or a line of JSON. Every row is taken to be as long as it may be.
std::string describe_training_plan(const ModelSpec& spec, const TrainSettings& settings,
                                   const std::vector<double>& shares, bool on_host, bool json);

}  // namespace shardlm
