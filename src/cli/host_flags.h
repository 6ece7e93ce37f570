// --hosts, and the flags that say how to reach them and how long to wait for them.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"

namespace shardlm {

struct HostShare {
  // As ssh takes it, perhaps with a user.
  std::string name;
  int ranks = 1;
};

struct HostFlags {
  std::vector<HostShare> listed;
  // Whether any was written as NAME:N.
  bool has_counts = false;
  // A network interface's name, or a subnet.
  std::optional<std::string> interface;
  std::optional<std::string> install_path;
  std::vector<std::string> ssh{"ssh"};
  double host_timeout_s = 30;
  double start_timeout_s = 60;

  void add_to(Flags& flags);

  // How many ranks a job has, given what --ranks or --split ask for. Throws InputError if that
  // does not suit the hosts.
  int rank_count(std::optional<int> asked) const;

  // Deals the ranks in blocks, and leaves out the hosts that get none. Throws InputError if the
  // hosts' counts are too low.
  std::vector<HostShare> deal(int ranks) const;

  std::chrono::milliseconds host_timeout() const;
  std::chrono::milliseconds start_timeout() const;
};

}  // namespace shardlm
