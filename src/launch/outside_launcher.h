// The life of a rank that the user started with mpiexec or srun.
#pragma once

#include <string>
#include <vector>

#include "launch/launch.h"
#include "launch/outside_task.h"

namespace shardlm {

// Returns the exit code. Of the ranks that fail, the lowest prints its error.
int run_outside_rank(const Program& program, const std::vector<std::string>& arguments, Task task);

}  // namespace shardlm
