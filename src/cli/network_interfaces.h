// This host's network interfaces, and which of them some traffic took.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace shardlm {

struct NetworkInterface {
  std::string name;
  // As negotiated. 0 if the driver does not say.
  int64_t megabits_per_s = 0;
  int64_t mtu = 0;
  // An adapter or a bond of them. Bridges and tunnels claim speeds that mean nothing.
  bool is_physical = false;
  int64_t received_bytes = 0;
};

// Of the interfaces that are up and have an address. That leaves out the parts of bonds and
// bridges.
std::set<std::string> addressed_interfaces();

// `root` holds sys/. What cannot be read there is 0.
std::vector<NetworkInterface> read_interfaces(const std::set<std::string>& names,
                                              const std::filesystem::path& root = "/");

// The one whose counter moved the most, if it accounts for a good part of `bytes`.
std::optional<NetworkInterface> find_carrier(const std::vector<NetworkInterface>& before,
                                             const std::vector<NetworkInterface>& after,
                                             int64_t bytes);

}  // namespace shardlm
