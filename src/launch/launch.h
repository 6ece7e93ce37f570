// Starts, watches and ends a job's ranks: what the program calls, and what it has to supply.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "launch/failure.h"
#include "launch/hosts/host_settings.h"

namespace shardlm {

class LeaderLink;
class RankLink;

struct Program {
  // Comes first in every process. Nothing if that is all there is to do, as for --help.
  std::function<std::optional<HostSettings>(const std::vector<std::string>& arguments)> parse;
  // Runs in the process that the user started. Under mpiexec or srun every rank is such a process,
  // and `world` has them all. Otherwise it is null.
  std::function<void(Communicator* world)> run_command;
  // Runs in each rank that supervise_job() started. `link` is null unless a job may follow.
  std::function<std::string(Communicator& world, const std::string& note, RankLink* link)> run_rank;
  // Called on another thread when the job is ending, and perhaps after the others have returned.
  std::function<void(const std::string& reason)> fail_requests;
  // The program's last word on an error, before it is printed.
  std::function<Failure(const Failure&)> reword;
  // Under mpiexec or srun, the ranks' arguments may differ in these alone.
  std::vector<std::string> per_rank_flags;
};

// The body of main(), whether this process is the user's own, a rank, or one end of ssh. Returns
// the exit code. `arguments` does not include the program's name.
int run_process(const Program& program, const std::vector<std::string>& arguments);

struct JobRequest {
  int ranks = 1;
  // For each rank's parse() and run_rank().
  std::vector<std::string> arguments;
  std::string note;
  HostSettings settings;
  // A signal that can be deferred goes on to the ranks as SIGTERM, and the job ends when they do.
  bool passes_on_sigterm = false;
};

// Runs a job in other processes, while this one keeps the terminal, the signals and the exit code.
// Returns what rank 0 returned, or throws the first Failure. Either way no rank is left here, and
// those on other hosts are ending.
std::string supervise_job(const JobRequest& request);

using Leader = std::function<void(LeaderLink& link)>;

// Likewise, but a job that loses ranks is followed by another, while `min_ranks` remain. `lead`, if
// it is set, runs meanwhile on a thread of this process, and the last job ends with it.
std::string supervise_with_recovery(const JobRequest& request, int min_ranks, const Leader& lead);

}  // namespace shardlm
