// A Communicator over the ranks of an MPI communicator.
#pragma once

#include <mpi.h>

#include <memory>

#include "comm/communicator.h"

namespace shardlm {

enum class Transport {
  // A shared window within a host, and messages between hosts. If the ranks are dealt to the hosts
  // in turns, and not in blocks, messages alone.
  fastest,
  messages,
};

// Collective. MPI must be running, and outlive the result. It works on a copy of `ranks`, so the
// caller's own messages are safe. Destroying it is collective too, unless an exception is the
// reason or a wait has timed out: the others may never come then, and MPI keeps its resources.
// Ranks that give different `island`s count as being on different hosts, wherever they are.
std::unique_ptr<Communicator> mpi_communicator(MPI_Comm ranks, const WaitPolicy& policy = {},
                                               Transport transport = Transport::fastest,
                                               int island = 0);

}  // namespace shardlm
