// --hosts, and the flags that say how to reach them.
#pragma once

#include <string>
#include <vector>

#include "cli/flags.h"

namespace shardlm {

struct HostFlags {
  std::vector<std::string> names;

  void add_to(Flags& flags);
};

}  // namespace shardlm
