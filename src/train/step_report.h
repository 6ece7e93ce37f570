// What one update did, over all ranks.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shardlm {

// Means over pairs. A reward is beta times how much likelier a completion is, in nats, than it was
// at the start.
struct PreferenceScores {
  double chosen_reward = 0;
  double rejected_reward = 0;
  // The share of pairs whose chosen reward is the higher.
  double accuracy = 0;
  double chosen_log_prob = 0;
  double rejected_log_prob = 0;

  double margin() const { return chosen_reward - rejected_reward; }
};

struct StepReport {
  // From 1.
  int64_t step = 0;
  int64_t total_steps = 0;
  // The passes over the data so far.
  double epoch = 0;
  // The mean over the update's targets or pairs, before the update, plus any balancing loss.
  double loss = 0;
  // The routers' balancing loss, without its coefficient.
  std::optional<double> aux_loss;
  std::optional<PreferenceScores> preferences;
  // Before clipping.
  double grad_norm = 0;
  double learning_rate = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  // Without evaluation and saving.
  double seconds = 0;
  // The time that a rank could not compute because it communicated or waited, as a mean over ranks.
  double communication_seconds = 0;
  std::vector<int64_t> peak_resident_bytes;
  // After the update.
  std::optional<double> eval_loss;
  std::optional<PreferenceScores> eval_preferences;
};

}  // namespace shardlm
