// The shape of a subcommand that generates: rank 0 does the talking, and the others run its steps.
#pragma once

#include "cli/command.h"
#include "cli/console.h"
#include "runtime/generation.h"

namespace shardlm {

class ReplyCommand : public JobCommand {
 public:
  void run(Launcher& launcher) override {
    limited(model_settings.open(console()));
    launcher.run_job(*this, "");
  }

  std::string run_rank(const Rank& rank) final {
    const OpenedModel model = limited(model_settings.open(rank));
    if (rank.is_first()) {
      lead(rank, model);
    } else {
      follow(rank, model);
    }
    return "";
  }

 protected:
  // Rank 0's part. It calls lead_generation() once, when it knows what cache it needs.
  virtual void lead(const Rank& rank, const OpenedModel& model) const = 0;
  virtual void follow(const Rank& rank, const OpenedModel& model) const {
    follow_generation(rank, model);
  }

  void add_context_flag(Flags& flags) {
    flags.add_number(
        {"--max-context", "N", "Most tokens of a prompt and its reply (default: the model's)"},
        model_settings.context, {2, 2e9});
  }

  OpenedModel limited(OpenedModel model) const {
    ModelSpec& spec = model.spec;
    spec.context = within_context(spec, "--max-context", model_settings.context, spec.context);
    return model;
  }

  ModelSettings model_settings;
  ReplySettings reply_settings;
};

}  // namespace shardlm
