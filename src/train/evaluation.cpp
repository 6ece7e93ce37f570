#include "train/evaluation.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/integers.h"

namespace shardlm {

int64_t choose_eval_every(const TrainSettings& settings, const RunSummary& training,
                          const Corpus* evaluation, int64_t steps_per_epoch, int64_t total_steps) {
  if (settings.eval_every) return *settings.eval_every;
  const bool is_watched = settings.eval_fraction || settings.keeps_best || settings.patience;
  if (evaluation == nullptr || !is_watched) return 0;
  // Evaluating should take a small part of the time, so twice its tokens are trained on in between.
  const int64_t least =
      divide_up(2 * evaluation->summary().tokens, divide_up(training.tokens, steps_per_epoch));
  return std::min(steps_per_epoch, std::max(least, divide_up(total_steps, 10)));
}

std::string describe_evaluation(const Corpus* evaluation, const TrainSettings& settings) {
  if (evaluation == nullptr) return "";
  return evaluation->fingerprint() +
         (evaluation->has_preferences()
              ? fmt::format(", beta {}", settings.dpo_beta.value_or(default_dpo_beta))
              : "");
}

}  // namespace shardlm
