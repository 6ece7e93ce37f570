// Learns how a step's time grows with its tokens, from the steps as they run.
//
// A machine's pace drifts by more than a drafted token costs, so a mean for each size would
// mislead. This is a Kalman filter on the logarithm of the time: a level that may move at every
// step, and a slope for each range of sizes, which hardly does.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>

namespace shardlm {

class StepCosts {
 public:
  explicit StepCosts(bool on_host = true);

  void record(int64_t tokens, double seconds);

  // For so many tokens, and `drafts` more. It is hopeful about drafts as far as it is unsure, so
  // that they get tried. With no step recorded, it is next to nothing.
  double seconds(int64_t tokens, int64_t drafts = 0) const;

 private:
  static constexpr std::array sizes{1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128};
  // The level, and then the slope that leads up to each size.
  using Terms = std::array<double, sizes.size()>;
  struct Belief {
    Terms mean{};
    std::array<Terms, sizes.size()> covariance{};
  };

  // How much of each term is in the time of so many tokens.
  static Terms shares_of(int64_t tokens);
  void drift();

  Belief prior_;
  Belief belief_;
  bool has_level_ = false;
  // So many of the first steps of each size are not typical, and how many of those have run.
  int warm_up_steps_;
  std::map<int64_t, int> warmed_up_;
};

}  // namespace shardlm
