#include "cli/network_interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <fstream>
#include <memory>

namespace shardlm {
namespace {

namespace fs = std::filesystem;

int64_t read_count(const fs::path& file) {
  int64_t count = 0;
  std::ifstream(file) >> count;
  return std::max<int64_t>(count, 0);
}

bool is_usable(const sockaddr* address) {
  if (address == nullptr) return false;
  if (address->sa_family != AF_INET6) return address->sa_family == AF_INET;
  // Every interface that is up has one of those.
  return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
}

}  // namespace

std::set<std::string> addressed_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::set<std::string> names;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if ((entry->ifa_flags & IFF_RUNNING) == 0 || !is_usable(entry->ifa_addr)) continue;
    // "eth0:1" is a second address of eth0.
    const std::string label = entry->ifa_name;
    names.insert(label.substr(0, label.find(':')));
  }
  return names;
}

std::vector<NetworkInterface> read_interfaces(const std::set<std::string>& names,
                                              const fs::path& root) {
  std::vector<NetworkInterface> interfaces;
  for (const std::string& name : names) {
    const fs::path folder = root / "sys/class/net" / name;
    std::error_code unreadable;
    interfaces.push_back({.name = name,
                          .megabits_per_s = read_count(folder / "speed"),
                          .mtu = read_count(folder / "mtu"),
                          .is_physical = fs::exists(folder / "device", unreadable) ||
                                         fs::exists(folder / "bonding", unreadable),
                          .received_bytes = read_count(folder / "statistics/rx_bytes")});
  }
  return interfaces;
}

std::optional<NetworkInterface> find_carrier(const std::vector<NetworkInterface>& before,
                                             const std::vector<NetworkInterface>& after,
                                             int64_t bytes) {
  std::optional<NetworkInterface> carrier;
  // MPI may spread a message over several.
  int64_t most_bytes = bytes / 4;
  for (const NetworkInterface& now : after) {
    const auto then = std::ranges::find(before, now.name, &NetworkInterface::name);
    if (then == before.end() || now.received_bytes - then->received_bytes <= most_bytes) continue;
    most_bytes = now.received_bytes - then->received_bytes;
    carrier = now;
  }
  return carrier;
}

}  // namespace shardlm
