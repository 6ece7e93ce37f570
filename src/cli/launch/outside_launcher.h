// The life of a rank that the user started with mpiexec or srun.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/command.h"

namespace shardlm {

// What the launcher says of this process.
struct Task {
  int index = 0;
  int count = 1;
};

// Nothing unless the environment is a launcher's.
std::optional<Task> outside_task();

// Returns the exit code. Of the ranks that fail, the lowest prints its error.
int run_outside_rank(const Commands& commands, const std::vector<std::string>& arguments,
                     Task task);

}  // namespace shardlm
