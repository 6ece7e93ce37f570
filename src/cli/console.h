// Where the runtime's notes and the progress of downloads and loading go: to standard error.
#pragma once

#include <string>
#include <string_view>

#include "runtime/console.h"

namespace shardlm {

Console console();

// Whether standard output is a terminal that has colors, and NO_COLOR is not set.
bool is_output_colored();

// With "\x1b" and the like for control characters, but for tabs and line ends.
std::string inert_text(std::string_view text);

}  // namespace shardlm
