// What this process may use of its host's processors.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "cli/placement.h"

namespace shardlm {

// The physical cores within the affinity mask, which a launcher or a cpuset may have narrowed.
// Neighbours in the list are neighbours on the chip.
std::vector<Core> allowed_cores();

// The tightest CPU quota of the cgroups around this process, in cores. `root` holds proc/ and sys/.
std::optional<double> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace shardlm
