// The flags that describe a training run, in groups, so that a subcommand adds only those that
// matter to it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "cli/flags.h"
#include "model/spec.h"
#include "train/deepspeed/config.h"
#include "train/settings.h"

namespace shardlm {

class TrainFlags {
 public:
  // --strategy.
  void add_strategy_flag(Flags& flags);
  // What else decides memory: --precision, --batch-size, --micro-batch-size, --max-length,
  // --optimizer, --momentum, --lora-rank, --lora-targets, --recompute, --keep-gathered and
  // --overlap.
  void add_memory_flags(Flags& flags);
  // What else decides speed: --data and how it is read, --chat-template, --pack and --from-scratch.
  void add_speed_flags(Flags& flags);
  // The rest: the run's length, the schedule, the optimizer's constants, evaluation and saving.
  void add_learning_flags(Flags& flags);

  const FlagNames& given() const { return given_; }
  bool is_given(std::string_view name) const { return given_.contains(name); }

  // As the flags set them. The precision defaults to bf16 for a bf16 checkpoint, else f32. Throws
  // InputError if flags contradict each other or the model.
  TrainSettings settings_for(const ModelSpec& spec) const;

  // The two halves of that, for a caller that changes the settings in between.
  TrainSettings unchecked_settings_for(const ModelSpec& spec) const;
  void check(const TrainSettings& settings, const ModelSpec& spec) const;

 private:
  TrainSettings settings_;
  std::optional<WeightFormat> precision_;
  std::optional<int64_t> lora_rank_;
  std::optional<double> lora_alpha_;
  std::vector<std::string> lora_targets_;
  FlagNames given_;
};

// Adds the group's flags to `flags`. Each that is then given puts its name in `given`.
void add_noting(Flags& flags, const Flags& group, FlagNames& given);

// The Setter of a flag that names a file or folder. `target` is a path or an optional one.
template <class Target>
Flags::Setter path_setter(Target& target) {
  return [&target](const std::string& text) {
    if (text.empty()) throw InputError("expected a path, not an empty text");
    target = text;
  };
}

}  // namespace shardlm
