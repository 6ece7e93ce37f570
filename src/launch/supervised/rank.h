// The life of a rank that supervise_job() started.
#pragma once

#include <string>

#include "launch/launch.h"

namespace shardlm {

// Returns the exit code. The rank prints no error itself, and ends when its supervisor does.
int run_supervised_rank(const Program& program, const std::string& address);

}  // namespace shardlm
