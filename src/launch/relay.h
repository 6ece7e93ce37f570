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

#include "launch/child_process.h"
#include "launch/supervisor.h"

namespace shardlm {

// What a relay or an agent gives the gate as its number. A rank gives its process id.
constexpr int agent_number = 0;

class RelayedJob {
 public:
  RelayedJob(const JobPlan& request, const std::string& lifeline_address,
             const std::string& ticket);

  // Good while this lives.
  const Invocation& mpiexec() const { return mpiexec_; }

 private:
  Descriptor plan_;
  Invocation mpiexec_;
};

// If the arguments are a relay's or an agent's, does its work and returns the exit code.
std::optional<int> play_relay_part(const std::vector<std::string>& arguments);

}  // namespace shardlm
