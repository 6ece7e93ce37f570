// Takes one rank from its communicator to its subcommand: cores, instruction set, device.
#pragma once

#include <string>

#include "cli/command.h"

namespace shardlm {

// Collective. Returns what the subcommand returned on this rank.
std::string run_as_rank(JobCommand& command, Communicator& communicator, const std::string& note);

}  // namespace shardlm
