// What training asks of its hosts' files, checked before any work is done.
#pragma once

#include <filesystem>

#include "comm/communicator.h"
#include "train/trainer.h"

namespace shardlm {

// Both are collective, and throw an InputError that names the rank and its host.

// Waits for every host to have its model, then compares that and the data with rank 0's.
void check_same_inputs(Communicator& communicator, const TrainingJob& job);

// Rank 0's host must hold the FolderLock of `output`.
void check_shared_output(Communicator& communicator, const std::filesystem::path& output);

}  // namespace shardlm
