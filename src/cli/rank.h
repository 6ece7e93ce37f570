// Runs a subcommand as one rank of a job.
#pragma once

#include <string>

#include "cli/command.h"

namespace shardlm {

// Collective. Returns what the subcommand returned on this rank.
std::string run_as_rank(JobCommand& command, Communicator& communicator, const std::string& note);

}  // namespace shardlm
