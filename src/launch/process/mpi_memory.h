// MPICH removes its files from /dev/shm only after a job that ends well, so we do.
#pragma once

#include <sys/types.h>

#include <set>
#include <string>

namespace shardlm {

// Removes MPICH's that this process has open, which is safe once all ranks have them.
void unlink_own_mpich_memory();

// Removes all that `process` has open, for ranks that are about to be killed.
void unlink_mpi_memory(pid_t process);

// A rank that is killed while MPI starts leaves files that nobody can ask it about. The end of this
// removes those that have appeared in its lifetime, and that no process has open.
class MpiMemorySweep {
 public:
  MpiMemorySweep();
  MpiMemorySweep(const MpiMemorySweep&) = delete;
  MpiMemorySweep& operator=(const MpiMemorySweep&) = delete;
  ~MpiMemorySweep();

 private:
  std::set<std::string> earlier_;
};

}  // namespace shardlm
