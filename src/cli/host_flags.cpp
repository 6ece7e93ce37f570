#include "cli/host_flags.h"

#include "base/error.h"
#include "cli/shared_flags.h"

namespace shardlm {
namespace {

std::string required(const std::string& text) {
  if (text.find_first_not_of(" \t\n\v\f\r") == std::string::npos) throw InputError("it is empty");
  return text;
}

}  // namespace

void HostFlags::add_to(Flags& flags) {
  flags.add({"--hosts", "A,B:2,...",
             "Start the ranks on these hosts over ssh. The first is this machine"},
            [this](const std::string& text) { set_hosts(text, max_ranks); });
  flags.add({"--interface", "NAME|SUBNET", "The network between the hosts: eth0, or 10.0.0.0/24"},
            [this](const std::string& text) { interface = required(text); });
  flags.add({"--install-path", "PATH", "Where the other hosts have shardlm (default: as here)"},
            [this](const std::string& text) { install_path = required(text); });
  flags.add({"--ssh", "COMMAND", "How to log in to a host, as in 'ssh -p 2222' (default: ssh)"},
            [this](const std::string& text) { ssh = required(text); });
  flags.add_number(
      {"--host-timeout", "SECONDS", "Give up a rank that is frozen or cut off so long"},
      host_timeout_s, {1, 1e6});
  flags.add_number({"--start-timeout", "SECONDS", "How long the ranks may take to find each other"},
                   start_timeout_s, {1, 1e6});
}

}  // namespace shardlm
