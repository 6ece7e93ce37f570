// The shape of a subcommand that generates: rank 0 does the talking, and the others run its steps.
#pragma once

#include <functional>

#include "cli/model_flags.h"
#include "cli/reply_flags.h"
#include "infer/generator.h"

namespace shardlm {

class ReplyCommand : public JobCommand {
 public:
  void run(Launcher& launcher) override;
  std::string run_rank(const Rank& rank) final;

 protected:
  // Rank 0's part. It calls with_generator() once, when it knows what cache it needs.
  virtual void lead(const Rank& rank, const OpenedModel& model) const = 0;

  // Loads the model on every rank, runs `work`, and lets the others go.
  static void with_generator(
      const Rank& rank, const OpenedModel& model, KvDemand demand,
      const std::optional<Tokenizer>& tokenizer,
      const std::function<void(Generator& generator, int64_t context)>& work);

  ModelFlags model_flags;
  ReplyFlags reply_flags;
};

}  // namespace shardlm
