// The subcommands. Each is defined in the file of its name.
#pragma once

#include <memory>

#include "cli/command.h"

namespace shardlm {

// In the order of --help.
Commands all_commands();

}  // namespace shardlm
