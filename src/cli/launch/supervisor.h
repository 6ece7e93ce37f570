// Runs a job in other processes on this host, while this one keeps the terminal, the signals and
// the exit code.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace shardlm {

struct JobRequest {
  int ranks = 1;
  // The command line, without the program's name.
  std::vector<std::string> arguments;
  std::string note;
  // For the ranks to start. They get a minute at least.
  std::chrono::milliseconds timeout{};
  // SIGTERM goes on to the ranks, and the job ends when they do.
  bool passes_on_sigterm = false;
};

// Returns what rank 0 returned, or throws the first Failure. Either way no rank is left.
std::string supervise_job(const JobRequest& request);

}  // namespace shardlm
