// How much memory this process uses, and how much more it may take.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace shardlm {

struct MemoryBudget {
  int64_t available_bytes = 0;
  // What sets the limit, worded for a message: "this host's free memory".
  std::string limited_by;
};

// The least of the host's available memory and what each cgroup around this process has left.
// Page cache that the kernel can drop counts as available. `root` holds proc/ and sys/.
MemoryBudget host_memory_budget(const std::filesystem::path& root = "/");

// What `ulimit -v` leaves this process alone, if it is set. Untouched pages count against it too.
std::optional<MemoryBudget> address_space_budget();

int64_t peak_resident_bytes();

}  // namespace shardlm
