// Parameters that a run may never ask for.
#pragma once

#include <functional>
#include <memory>

#include "model/parameters/parameter_source.h"

namespace shardlm {

// The first use calls `open`, and throws what that does. It is for one thread.
std::unique_ptr<ParameterSource> open_on_first_use(
    std::function<std::unique_ptr<ParameterSource>()> open);

}  // namespace shardlm
