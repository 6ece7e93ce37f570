// Runs shardlm on another host, and finds out beforehand whether that will work.
#pragma once

#include <string>
#include <vector>

#include "launch/hosts/host_settings.h"

namespace shardlm {

// The words of ssh's command before the host. It never asks a question.
std::vector<std::string> ssh_command(const HostSettings& flags);

// A command for the other host's shell that runs its shardlm. Arguments may be appended.
std::string remote_program(const HostSettings& flags);

// Logs in to all but the first of `hosts` at once, and returns the address at which they can reach
// this one. Throws InputError unless the first is this machine and the others have this version.
std::string check_hosts(const HostSettings& flags, const std::vector<HostShare>& hosts);

}  // namespace shardlm
