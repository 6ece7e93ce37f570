// A rank that the user started with mpiexec or srun.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/launch.h"

namespace shardlm {

// What the launcher says of this process.
struct Task {
  int index = 0;
  int count = 1;
  bool has_one_host = false;
  // Whether this is the task to report an error that all have.
  bool speaks_for_all = false;
};

// From the environment. Nothing unless this process is meant as a rank. A command in an interactive
// shell of Slurm's is not, though it inherits a task's variables.
std::optional<Task> outside_task();

// Collective over MPI_COMM_WORLD, and the first thing that the ranks tell each other. Returns each
// one's host. All throw the same InputError if their versions or arguments differ.
std::vector<std::string> shake_hands(const std::vector<std::string>& arguments,
                                     const std::vector<std::string>& per_rank_flags);

// Returns the exit code. Of the ranks that fail, the lowest has its error printed.
int run_outside_rank(const Program& program, const std::vector<std::string>& arguments, Task task);

}  // namespace shardlm
