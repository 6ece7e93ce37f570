// Runs a job in other processes and watches over them, while this one keeps the terminal, the
// signals and the exit code.
#pragma once

#include <string>
#include <vector>

#include "launch/hosts/host_settings.h"
#include "launch/lifeline.h"

namespace shardlm {

struct JobPlan {
  Orders orders;
  HostSettings flags;
  // With their ranks. Empty without --hosts.
  std::vector<HostShare> hosts;
  // Where the other hosts can reach this one.
  std::string own_address;
  // A signal that can be deferred goes on to the ranks as SIGTERM, and the job ends when they do.
  bool passes_on_sigterm = false;
};

}  // namespace shardlm
