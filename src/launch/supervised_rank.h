// The life of a rank that supervise_job() started.
#pragma once

#include <string>

#include "cli/command.h"

namespace shardlm {

// Returns the exit code. The rank prints no error itself, and ends when its supervisor does.
int run_supervised_rank(const Commands& commands, const std::string& lifeline_address);

}  // namespace shardlm
