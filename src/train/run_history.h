// What a run has learned so far. Checkpoints keep it, so that the best step and the patience
// outlast a resume.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardlm {

struct LossAt {
  int64_t step = 0;
  double loss = 0;
};

struct RunHistory {
  // Of the updates' batches.
  std::optional<LossAt> first_loss;
  std::optional<LossAt> last_loss;

  // What the eval losses are of. Those of different things cannot be compared.
  std::string evaluated;
  // From before the first update that followed. It is no candidate for the best.
  std::optional<LossAt> first_eval;
  std::optional<LossAt> last_eval;
  // The earliest of the lowest.
  std::optional<LossAt> best_eval;
  int64_t evals_since_best = 0;
  // The export is that of the best step, once there is one.
  bool keeps_best = false;

  void add_update(LossAt update);
  void add_evaluation(LossAt evaluation);

  std::optional<int64_t> kept_step() const;
  bool has_run_out_of(std::optional<int64_t> patience) const;

  // For a history that is still empty: takes over what holds of a checkpoint's, and adds a notice
  // for what does not. Throws InputError if the run would lose a best step that was kept.
  void resume(const RunHistory& saved, int64_t steps_done, bool has_export,
              std::vector<std::string>& notices);
};

}  // namespace shardlm
