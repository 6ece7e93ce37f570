// What `train` says at the start of a run and at its end.
#pragma once

#include <string>

#include "train/trainer.h"

namespace shardlm {

// With no line end after its last line.
std::string describe_start(const RunSummary& run, const TrainSettings& settings, int ranks);

// Ask before the run, as the model's folder may be gone by its end.
bool can_chat(const TrainingJob& job);

// What was learned, why the run ended, what was saved, and the command that tries it.
std::string describe_end(const TrainingJob& job, const TrainingOutcome& outcome, bool chats);

}  // namespace shardlm
