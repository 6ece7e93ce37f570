#pragma once

#include <cstddef>
#include <span>

#include "device/cpu/thread_team.h"

namespace shardlm {

// Has the kernel back memory that is about to be written, a huge page to each task. Threads that
// met in a fresh page would each clear one for it. No value changes.
void fault_in(ThreadTeam& team, std::span<std::byte> memory);

}  // namespace shardlm
