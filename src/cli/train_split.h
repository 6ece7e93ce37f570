// --split auto for training: moves work off the ranks whose share would not fit their memory.
#pragma once

#include <vector>

#include "cli/command.h"
#include "train/trainer.h"

namespace shardlm {

// Collective. Without --split auto, the rank's shares as they are.
std::vector<double> training_shares(const Rank& rank, const TrainingJob& job);

}  // namespace shardlm
