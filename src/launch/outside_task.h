// Tells from the environment whether mpiexec or srun started this process as one of a job's ranks.
#pragma once

#include <optional>

namespace shardlm {

// What the launcher says of this process.
struct Task {
  int index = 0;
  int count = 1;
  bool has_one_host = false;
  // Whether this is the task to report an error that all have.
  bool speaks_for_all = false;
};

// Nothing unless this process is meant as a rank. A command in an interactive shell of Slurm's is
// not, though it inherits a task's variables.
std::optional<Task> outside_task();

}  // namespace shardlm
