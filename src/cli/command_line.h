// Parses the command line, and answers --help and --version.
#pragma once

#include <span>
#include <string>

#include "cli/command.h"

namespace shardlm {

// Sets the flags of the chosen subcommand and returns it, or prints the help or the version and
// returns null. `arguments` does not include the program's name. Throws InputError.
Command* parse_command_line(const Commands& commands, std::span<const std::string> arguments);

}  // namespace shardlm
