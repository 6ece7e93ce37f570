// What this host calls itself.
#pragma once

#include <unistd.h>

#include <array>
#include <climits>
#include <string>

namespace shardlm {

inline std::string own_host_name() {
  // No name is longer, so the call cannot fail.
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size());
  return name.data();
}

}  // namespace shardlm
