// Each host reads its own copies of a run's files, so they are compared before any work is done.
#pragma once

#include "train/trainer.h"

namespace shardlm {

// Collective. Waits for every host to have its model, then compares that and the data with rank
// 0's. Throws an InputError that names the rank and its host.
void check_same_inputs(Communicator& communicator, const TrainingJob& job);

}  // namespace shardlm
