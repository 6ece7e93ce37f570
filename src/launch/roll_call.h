// The first thing that ranks from an outside launcher tell each other: their hosts, versions and
// arguments. It is plain MPI in a fixed form, so that unlike versions understand each other.
#pragma once

#include <string>
#include <vector>

namespace shardlm {

struct RollCall {
  // Each rank's.
  std::vector<std::string> hosts;
  // The same on every rank, and empty if all agree.
  std::string objection;
};

// Collective over MPI_COMM_WORLD.
RollCall call_roll(const std::vector<std::string>& arguments);

}  // namespace shardlm
