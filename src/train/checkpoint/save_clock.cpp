#include "train/checkpoint/save_clock.h"

#include <algorithm>

namespace shardlm {
namespace {

// Of the run's time. The promise is 5%, and a save may be slower than the one before.
constexpr double saving_share = 0.04;
// Until a save has been timed.
constexpr double assumed_bytes_per_s = 200e6;
constexpr double assumed_latency_s = 0.05;
// How much faster than that the disk may prove.
constexpr double hoped_speed_up = 5;

// Where saving is cheap, the pauses grow with the run, which spares the disk.
constexpr double pause_share = 0.1;
constexpr double shortest_pause_s = 2;
constexpr double longest_pause_s = 600;

}  // namespace

SaveClock::SaveClock(int64_t bytes)
    : expected_s_(assumed_latency_s + (static_cast<double>(bytes) / assumed_bytes_per_s)) {}

bool SaveClock::is_due(double now_s, double share_done) const {
  const double pause_s = std::clamp(pause_share * now_s, shortest_pause_s, longest_pause_s);
  // On a fast disk, a large model should not wait hours for a guess. So the first save may borrow
  // from the time that the run has yet to take.
  const double run_s = last_save_s_ > 0 ? now_s : now_s * std::min(hoped_speed_up, 1 / share_done);
  return now_s - last_save_s_ >= pause_s && spent_s_ + expected_s_ <= saving_share * run_s;
}

void SaveClock::note_save(double now_s, double took_s) {
  // A job that was suspended overnight in the middle of a save must not go weeks without the next.
  expected_s_ = std::min(took_s, std::max(20 * expected_s_, 60.0));
  spent_s_ += expected_s_;
  last_save_s_ = now_s;
}

}  // namespace shardlm
