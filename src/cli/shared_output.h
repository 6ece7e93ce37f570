// Checks, before any work is done, that every host will write its checkpoints to one folder.
#pragma once

#include <filesystem>

#include "comm/communicator.h"

namespace shardlm {

// Collective. Rank 0's host must hold the FolderLock of `output`. Throws an InputError that names
// the rank and its host.
void check_shared_output(Communicator& communicator, const std::filesystem::path& output);

}  // namespace shardlm
