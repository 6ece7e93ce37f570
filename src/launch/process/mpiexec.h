// Finds MPI's launcher, and words the command that starts ranks on this host.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launch/launch.h"
#include "launch/process/child_process.h"

namespace shardlm {

std::filesystem::path own_program();

// The launcher that was installed with this program, else that of the MPI that it was built with,
// else the one on PATH.
std::filesystem::path find_mpiexec();

// The part of that launcher that runs on each host, if it is MPICH's Hydra.
std::optional<std::filesystem::path> find_hydra_proxy();

// The ranks are told to connect to `address`. They get only the first argument, for ps.
Invocation local_job(const JobRequest& request, const std::string& address);

// For a rank whose job another launcher has put on one host. Call it before MPI or any thread
// starts.
void keep_rank_off_the_network();

}  // namespace shardlm
