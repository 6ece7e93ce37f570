// Tells from the environment whether mpiexec or srun started this process as a rank.
#include <fcntl.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <string>
#include <string_view>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/parsing.h"
#include "launch/outside/outside.h"

namespace shardlm {
namespace {

std::string_view launcher_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

bool has_variable(const char* name) {
  return !launcher_variable(name).empty();
}

std::optional<Task> task_from(const char* index_variable, const char* count_variable,
                              bool has_one_host) {
  if (!has_variable(index_variable) || !has_variable(count_variable)) return std::nullopt;
  try {
    const int index = parse_number<int>(launcher_variable(index_variable), {0, INT_MAX});
    const int count = parse_number<int>(launcher_variable(count_variable), {1, INT_MAX});
    return Task{index, count, has_one_host, index == 0};
  } catch (const InputError& error) {
    throw InputError("{} or {}: {}", index_variable, count_variable, error.what());
  }
}

// mpiexec says how many of its ranks are on this host.
std::optional<Task> mpiexec_task(const char* index_variable, const char* count_variable,
                                 const char* local_count_variable) {
  return task_from(index_variable, count_variable,
                   launcher_variable(local_count_variable) == launcher_variable(count_variable));
}

bool has_controlling_terminal() {
  return Descriptor(open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC)).is_open();
}

// srun started this very process, and not a shell or a script around it.
bool is_slurms_own_task() {
  return launcher_variable("SLURM_TASK_PID") == std::to_string(getpid());
}

// The shell of `srun --pty` or salloc. A step that is started from there inherits the variable, but
// not the terminal.
bool is_in_slurms_shell() {
  return has_variable("SLURM_PTY_PORT") && !is_slurms_own_task() && has_controlling_terminal();
}

// A step whose --mpi is not pmi2.
std::optional<Task> step_without_pmi(bool has_one_host) {
  std::optional<Task> task = task_from("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", has_one_host);
  if (!task || task->count == 1) return std::nullopt;
  if (has_variable("PMIX_RANK") || is_slurms_own_task()) return task;
  // With no MPI to join, a shell's command is on its own. Only the first task can be someone's
  // shell; the others are refused, or a script would run the same job once for each.
  if (task->index == 0) return std::nullopt;
  task->speaks_for_all = task->index == 1 && has_variable("SLURM_TASK_PID");
  return task;
}

}  // namespace

std::optional<Task> outside_task() {
  if (const auto task = mpiexec_task("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                     "OMPI_COMM_WORLD_LOCAL_SIZE")) {
    return task;
  }
  // Slurm's pmi2 has the names of MPICH's mpiexec, but for this one.
  if (has_variable("MPI_LOCALNRANKS")) {
    return mpiexec_task("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS");
  }
  if (is_in_slurms_shell()) return std::nullopt;
  const bool has_one_host = launcher_variable("SLURM_STEP_NUM_NODES") == "1";
  if (const auto task = task_from("PMI_RANK", "PMI_SIZE", has_one_host)) return task;
  return step_without_pmi(has_one_host);
}

}  // namespace shardlm
