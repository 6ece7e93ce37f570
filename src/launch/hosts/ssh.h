// Runs shardlm on another host, and finds out beforehand whether that will work.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launch/hosts/host_settings.h"
#include "launch/process/child_process.h"

namespace shardlm {

// ssh's command before the host. It never asks a question.
std::string ssh_command(const HostSettings& settings);

// Runs `command` on `host`, through an ssh_command().
Invocation ssh_invocation(const std::string& ssh, const std::string& host,
                          const std::string& command, Environment environment);

// A command for the other host's shell that runs its shardlm. Arguments may be appended.
std::string remote_program(const HostSettings& settings);

// Logs in to all but the first of `hosts` at once, and returns the address at which they can reach
// this one. Throws InputError unless the first is this machine and the others have this version.
std::string check_hosts(const HostSettings& settings, const std::vector<HostShare>& hosts);

// Asks the same of one host, without waiting.
class HostProbe {
 public:
  HostProbe(const HostSettings& settings, const std::string& host);
  ~HostProbe() { login_.end(); }

  // Whether it can run a rank, once that is known.
  std::optional<bool> answer();

 private:
  std::chrono::steady_clock::time_point deadline_;
  ChildProcess login_;
};

}  // namespace shardlm
