// The whole program, given its subcommands.
#pragma once

#include <string>
#include <vector>

#include "cli/command.h"

namespace shardlm {

// Works out whether this process is the user's own or a rank, and plays that part. Returns the
// exit code. `arguments` does not include the program's name.
int run_program(const Commands& commands, const std::vector<std::string>& arguments);

}  // namespace shardlm
