// The hosts of a job, how to reach them and how long to wait for them.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

struct HostShare {
  // As ssh takes it, perhaps with a user.
  std::string name;
  int ranks = 1;
};

struct HostSettings {
  std::vector<HostShare> listed;
  // Whether any was written as NAME:N.
  bool has_counts = false;
  // A network interface's name, or a subnet.
  std::optional<std::string> interface;
  std::optional<std::string> install_path;
  // A command, which is split at spaces.
  std::string ssh = "ssh";
  double host_timeout_s = 30;
  double start_timeout_s = 60;

  // Reads a list such as "a,user@b,c:2". This and the next two throw InputError.
  void set_hosts(std::string_view list, int most_ranks);

  // How many ranks a job has, given how many the user has asked for in another way.
  int rank_count(std::optional<int> asked) const;

  // Deals the ranks in blocks, and leaves out the hosts that get none.
  std::vector<HostShare> deal(int ranks) const;

  std::chrono::milliseconds host_timeout() const { return rounded(host_timeout_s); }
  std::chrono::milliseconds start_timeout() const { return rounded(start_timeout_s); }

 private:
  static std::chrono::milliseconds rounded(double seconds) {
    return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  }
};

}  // namespace shardlm
