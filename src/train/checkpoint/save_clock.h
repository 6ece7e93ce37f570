// When to save unasked: often enough that a kill costs little, and seldom enough that saving does.
#pragma once

#include <cstdint>

namespace shardlm {

// Times are in seconds since the first update began.
class SaveClock {
 public:
  // `bytes` is what a save writes.
  explicit SaveClock(int64_t bytes);

  // `share_done` is of the steps that this process is to make, and above 0.
  bool is_due(double now_s, double share_done) const;
  // Of a save that it asked for, and that has just ended.
  void note_save(double now_s, double took_s);

 private:
  double expected_s_;
  double spent_s_ = 0;
  double last_save_s_ = 0;
};

}  // namespace shardlm
