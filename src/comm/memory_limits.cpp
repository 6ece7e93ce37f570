#include "comm/memory_limits.h"

#include <string>
#include <vector>

#include "comm/exchange.h"

namespace shardlm {

void check_memory_limits(Communicator& communicator, const Device& device,
                         const MemoryCheck& check) {
  const int rank = communicator.rank();
  const std::vector<std::string> memories = all_gather_sequences(communicator, device.memory_id());
  std::vector<int> sharing = ranks_on_own_host(communicator);
  std::erase_if(sharing, [&](int other) { return memories[other] != memories[rank]; });
  agree(communicator, [&] {
    check(sharing, device.memory_budget());
    if (const auto own_budget = address_space_budget(); own_budget && device.is_host()) {
      check({&rank, 1}, *own_budget);
    }
  });
}

}  // namespace shardlm
