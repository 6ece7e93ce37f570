// Where the runtime's notes and the progress of downloads and loading go: to standard error.
#pragma once

#include "runtime/console.h"

namespace shardlm {

Console console();

// Whether standard output is a terminal that has colors, and NO_COLOR is not set.
bool is_output_colored();

}  // namespace shardlm
