#include "comm/mpi_communicator.h"

#include <utility>

#include "comm/mpi_transports.h"

namespace shardlm {

std::unique_ptr<Communicator> mpi_communicator(MPI_Comm ranks, const WaitPolicy& policy,
                                               Transport transport) {
  auto group = std::make_unique<MpiGroup>(ranks, policy);
  if (transport == Transport::fastest && group->is_on_one_host()) {
    return window_transport(std::move(group));
  }
  return message_transport(std::move(group));
}

}  // namespace shardlm
