// --hosts, and the flags that say how to reach them and how long to wait for them.
#pragma once

#include "cli/flags.h"
#include "launch/hosts/host_settings.h"

namespace shardlm {

struct HostFlags : HostSettings {
  void add_to(Flags& flags);
};

}  // namespace shardlm
