// Times the link between two ranks, with the gathers that inference uses.
#pragma once

#include "comm/communicator.h"

namespace shardlm {

struct LinkSpeed {
  // Of a small message, one way.
  double latency_s = 0;
  // Each way, while both ends send.
  double bytes_per_s = 0;
};

// Collective over two ranks. Its messages shrink with the link's speed, so it takes about half
// a second.
LinkSpeed time_link(Communicator& pair);

}  // namespace shardlm
