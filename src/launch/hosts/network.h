// This host's IPv4 addresses, and which of them a job is to use.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace shardlm {

constexpr const char* loopback_address = "127.0.0.1";

constexpr const char* network_advice =
    "The hosts must reach each other on any TCP port, so check their firewalls; if they have "
    "several networks, pick one with --interface";

struct NetworkAddress {
  std::string device;
  std::string address;
};

// Of the devices that are up. The loopback address only if there is no other.
std::vector<std::string> own_addresses();

// `choice` is a value of --interface. Throws InputError if this host has none such.
NetworkAddress find_interface(const std::string& choice);

// Keeps MPI's and NCCL's traffic to that interface. Call it before MPI or any thread starts.
void use_interface(const std::string& choice);

// `host` may start with "user@".
bool is_this_machine(const std::string& host);

// The address from which this host would reach that one, if its name is known here.
std::optional<std::string> address_towards(const std::string& host);

}  // namespace shardlm
