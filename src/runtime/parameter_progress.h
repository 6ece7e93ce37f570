// Shows how far work has come that reads each of a model's parameters once.
#pragma once

#include <memory>
#include <string_view>

#include "model/parameters/parameter_source.h"
#include "runtime/console.h"

namespace shardlm {

// It reads from `source`, and the console shows the progress of `task` for as long as it lives.
std::unique_ptr<ParameterSource> with_progress(std::unique_ptr<ParameterSource> source,
                                               const ModelSpec& spec, std::string_view task,
                                               const Console& console);

}  // namespace shardlm
