// Which ranks draw on which of a host's limits on memory.
#pragma once

#include <functional>
#include <span>

#include "comm/communicator.h"
#include "device/device.h"

namespace shardlm {

using MemoryCheck = std::function<void(std::span<const int> ranks, const MemoryBudget& budget)>;

// Collective. Calls `check` for each budget that limits this rank, with the ranks that share it.
// If it throws on any rank, all throw, as with agree().
void check_memory_limits(Communicator& communicator, const Device& device,
                         const MemoryCheck& check);

}  // namespace shardlm
