// Keeps a model in the cache while a job downloads or uses it: training, for one, reads the model's
// folder again hours later. Where a file system has no locks, nothing counts as held.
#pragma once

#include <filesystem>
#include <optional>

#include "base/descriptor.h"

namespace shardlm {

// Shares the lock with other jobs, after any removal that is under way. A job that may not write
// to the cache can go without.
void hold_until_exit(const std::filesystem::path& lock_file);

// Nothing if another process holds it. Throws std::filesystem::filesystem_error.
std::optional<Descriptor> try_to_lock_alone(const std::filesystem::path& lock_file);

// Whether a process has it for itself, as a download has its blob's lock.
bool is_locked_alone(const std::filesystem::path& lock_file);

}  // namespace shardlm
