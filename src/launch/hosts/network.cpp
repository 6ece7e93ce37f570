#include "launch/hosts/network.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/host_name.h"
#include "base/parsing.h"

namespace shardlm {
namespace {

std::string spell(in_addr address) {
  std::array<char, INET_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET, &address, text.data(), text.size());
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.");
}

std::vector<NetworkAddress> all_addresses() {
  ifaddrs* first = nullptr;
  check_system(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<NetworkAddress> addresses;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const sockaddr* address = entry->ifa_addr;
    if (address == nullptr || address->sa_family != AF_INET) continue;
    if ((entry->ifa_flags & IFF_UP) == 0) continue;
    addresses.push_back(
        {entry->ifa_name, spell(reinterpret_cast<const sockaddr_in*>(address)->sin_addr)});
  }
  return addresses;
}

bool is_in_subnet(const std::string& address, const std::string& subnet) {
  const size_t slash = subnet.find('/');
  in_addr network{};
  int bits = 0;
  try {
    bits = parse_number<int>(subnet.substr(slash + 1), {1, 32});
  } catch (const InputError&) {
    bits = 0;
  }
  if (bits == 0 || inet_pton(AF_INET, subnet.substr(0, slash).c_str(), &network) != 1) {
    throw InputError("--interface: '{}' is not a subnet such as 10.0.0.0/24", subnet);
  }
  return ntohl(inet_addr(address.c_str()) ^ network.s_addr) >> (32 - bits) == 0;
}

std::string without_user(const std::string& host) {
  return host.substr(host.find('@') + 1);
}

std::optional<sockaddr_in> resolve(const std::string& host) {
  const addrinfo hints{.ai_family = AF_INET, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(without_user(host).c_str(), "22", &hints, &found) != 0) return std::nullopt;
  const sockaddr_in address = *reinterpret_cast<const sockaddr_in*>(found->ai_addr);
  freeaddrinfo(found);
  return address;
}

}  // namespace

std::vector<std::string> own_addresses() {
  std::vector<std::string> addresses;
  for (const NetworkAddress& own : all_addresses()) {
    if (!is_loopback(own.address)) addresses.push_back(own.address);
  }
  if (addresses.empty()) addresses.emplace_back(loopback_address);
  return addresses;
}

NetworkAddress find_interface(const std::string& choice) {
  const bool is_subnet = choice.find('/') != std::string::npos;
  std::string known;
  for (const NetworkAddress& own : all_addresses()) {
    if (is_subnet ? is_in_subnet(own.address, choice) : own.device == choice) return own;
    known += fmt::format("{}{} ({})", known.empty() ? "" : ", ", own.device, own.address);
  }
  throw InputError(
      "--interface {} is not on this host, which has {}. Where the hosts' names for it differ, "
      "give its subnet, such as 10.0.0.0/24",
      choice, known);
}

void use_interface(const std::string& choice) {
  const std::string device = find_interface(choice).device;
  for (const char* variable : {"UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE",
                               "OMPI_MCA_btl_tcp_if_include", "NCCL_SOCKET_IFNAME"}) {
    setenv(variable, device.c_str(), /*replace=*/1);
  }
}

bool is_this_machine(const std::string& host) {
  const std::string name = without_user(host);
  const std::string own_name = own_host_name();
  if (name == "localhost" || name == own_name || own_name.starts_with(name + '.')) return true;
  const std::optional<sockaddr_in> found = resolve(host);
  if (!found) return false;
  const std::string address = spell(found->sin_addr);
  return is_loopback(address) || std::ranges::count(own_addresses(), address) != 0;
}

std::optional<std::string> address_towards(const std::string& host) {
  std::optional<sockaddr_in> place = resolve(host);
  if (!place) return std::nullopt;
  // Connecting a datagram socket picks a route, and sends nothing.
  const Descriptor probe(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  auto* generic = reinterpret_cast<sockaddr*>(&*place);
  socklen_t size = sizeof(*place);
  if (connect(probe.number(), generic, size) != 0) return std::nullopt;
  if (getsockname(probe.number(), generic, &size) != 0) return std::nullopt;
  return spell(place->sin_addr);
}

}  // namespace shardlm
