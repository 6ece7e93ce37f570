// The flags that describe a training run, in groups, so that a subcommand adds only those that
// matter to it.
#pragma once

#include "cli/flags.h"
#include "runtime/training.h"

namespace shardlm {

struct TrainFlags : TrainingRequest {
  // --strategy.
  void add_strategy_flag(Flags& flags);
  // What else decides memory: the precision, the batch, the optimizer, the adapter, and how the
  // work is done.
  void add_memory_flags(Flags& flags);
  // What else decides speed: the data and how it is read, the base, and the balancing loss.
  void add_speed_flags(Flags& flags);
  // The rest: the run's length, the schedule, the optimizer's constants, evaluation and saving.
  void add_learning_flags(Flags& flags);
};

}  // namespace shardlm
