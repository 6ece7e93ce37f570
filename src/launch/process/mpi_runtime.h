// Starts MPI in this process, and works around what MPI's libraries do at start and end.
#pragma once

#include <memory>

#include "comm/communicator.h"

namespace shardlm {

// UCX, which many MPIs link, spends 0.4 s before main() on hooks into the allocator that we have no
// use for. Only the environment can stop it, so unless the user has chosen, this runs the program
// again with UCX_MEM_EVENTS=no. It belongs in .preinit_array, ahead of any library's start-up.
void restart_without_memory_hooks(int argument_count, char** arguments, char** environment);

// Collective. Initializes MPI, and returns how many ranks it joined.
int start_mpi();

// Collective. All those ranks.
std::unique_ptr<Communicator> open_world();

// Collective. `world` is null if it was never opened.
void finish_mpi(std::unique_ptr<Communicator> world);

// Has an outside launcher end every rank. Any thread may call it.
[[noreturn]] void abort_job(int exit_code);

}  // namespace shardlm
