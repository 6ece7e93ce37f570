// Starts a job on several hosts through Hydra, with this program on both ends of ssh:
//
//   mpiexec -> shardlm (relay) -> ssh -> shardlm (agent) -> hydra_pmi_proxy -> ranks
//
// So each host uses its own installation, the environment travels inside ssh and only in part, and
// a host that is cut off has someone to clear up. For the first host the relay becomes the proxy.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/launch.h"
#include "launch/process/child_process.h"

namespace shardlm {

// A file that tells the relays of the job and of its supervisor's two listeners.
Descriptor relay_plan(const HostSettings& settings, const std::string& local_address,
                      const std::string& ticket);

// Good while `plan` is open.
Invocation relayed_job(const JobRequest& request, const std::vector<HostShare>& hosts,
                       const std::string& own_address, const Descriptor& plan);

// If the arguments are a relay's or an agent's, does its work and returns the exit code.
std::optional<int> run_if_relay(const std::vector<std::string>& arguments);

}  // namespace shardlm
