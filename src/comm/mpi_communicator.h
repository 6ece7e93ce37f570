// A Communicator over the ranks of an MPI communicator.
#pragma once

#include <mpi.h>

#include <memory>

#include "comm/communicator.h"

namespace shardlm {

enum class Transport {
  // A shared window if all ranks are on one host, else messages.
  fastest,
  messages,
};

// Collective. MPI must be running, and outlive the result. It works on a copy of `ranks`, so the
// caller's own messages are safe. Destroying it is collective too, unless an exception is the
// reason or a wait has timed out: the others may never come then, and MPI keeps its resources.
std::unique_ptr<Communicator> mpi_communicator(MPI_Comm ranks, const WaitPolicy& policy = {},
                                               Transport transport = Transport::fastest);

}  // namespace shardlm
