// What a subcommand is, and what the frame hands it. To add one, implement Command or JobCommand
// in a file of commands/ and list it in commands.h and commands.cpp.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "cli/shared_flags.h"
#include "launch/launch.h"
#include "runtime/rank.h"

namespace shardlm {

class JobCommand;

// Starts the ranks of a job, and ends them all if one fails. A rank may be another process, which
// knows only the flags and `note`. The calls return what rank 0 returned.
class Launcher {
 public:
  virtual ~Launcher() = default;

  // Runs on the ranks that the flags, or an outside launcher, ask for. At most once. Where the
  // command recovers, one job may follow another, and `lead` runs in this process meanwhile.
  virtual std::string run_job(JobCommand& command, const std::string& note,
                              const Leader& lead = {}) = 0;

  // Runs on `ranks` fresh processes, so that one job's memory and binding leave the next alone.
  // Throws InputError under an outside launcher.
  virtual std::string run_fresh_job(JobCommand& command, const std::string& note, int ranks) = 0;

  // False only on the ranks after the first that an outside launcher started.
  virtual bool is_first_process() const = 0;

  // How many ranks mpiexec or srun started, if one of them did.
  virtual std::optional<int> outside_ranks() const = 0;
};

struct Usage {
  std::string name;
  std::string summary;
  // A whole command line.
  std::string example;
};

class Command {
 public:
  virtual ~Command() = default;

  virtual Usage usage() const = 0;
  virtual void add_flags(Flags& flags) = 0;

  // Runs in the process that the user started: the place to download, to check what is cheap to
  // check, and then to start ranks. Under mpiexec or srun, every rank is such a process; only the
  // first has standard input and output, and an error on any ends them all.
  virtual void run(Launcher& launcher) = 0;
};

// A subcommand that has ranks. Its add_flags() calls job.add_to().
class JobCommand : public Command {
 public:
  // An exception on any rank ends the job, even while the others wait in a collective. Rank 0
  // has the user's own standard input and output; all have standard error.
  virtual std::string run_rank(const Rank& rank) = 0;

  // True if the ranks call defer_termination(), so SIGTERM is to be passed on to them.
  virtual bool saves_on_sigterm() const { return false; }

  bool recovers(const Launcher& launcher) const {
    return job.min_ranks && !launcher.outside_ranks();
  }

  JobFlags job;
  // Set during run_rank(), where the command recovers.
  RankLink* link = nullptr;
};

using Commands = std::vector<std::unique_ptr<Command>>;

}  // namespace shardlm
