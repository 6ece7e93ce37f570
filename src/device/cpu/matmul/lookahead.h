// Fetches the strips that a product needs next, a little at a time.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "device/cpu/matmul/strips.h"

namespace shardlm {

// Products take this many strips at a time.
constexpr int panel_strips = 4;
constexpr int64_t panel_rows = panel_strips * strip_rows;

// Into the second-level cache. Asking for the first was measured to cost a quarter of the
// bandwidth.
[[gnu::always_inline]] inline void fetch_line(const std::byte* line) {
  __builtin_prefetch(line, 0, 2);
}

// Zen 5 was measured to draw up to a third more from memory with one stream of loads than with
// four. It is AMD's first with this instruction.
inline bool prefers_one_stream() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
  return false;
#endif
}

class Lookahead {
 public:
  // Fetches nothing.
  Lookahead() = default;

  // Fetches `bytes` of up to panel_strips strips, in the course of `calls` calls.
  Lookahead(const std::byte* first, int64_t strips, int64_t strip_bytes, int64_t bytes,
            int64_t calls)
      : next_(first), due_(first), end_(first + bytes), step_bytes_(divide_up(bytes, calls)) {
    for (int64_t strip = 1; strip < panel_strips; ++strip) {
      offsets_[strip - 1] = std::min(strip, strips - 1) * strip_bytes;
    }
  }

  // Fetches `bytes` that follow each other.
  static Lookahead in_order(const std::byte* first, int64_t bytes, int64_t calls) {
    Lookahead ahead(first, panel_strips, line_bytes, bytes, calls);
    ahead.pace_ = panel_strips * line_bytes;
    return ahead;
  }

  // From `turn` on, it fetches what follows `target` instead.
  void divert(const std::byte* turn, const std::byte* target) {
    turn_ = turn;
    jump_ = target - turn;
  }

  [[gnu::always_inline]] void fetch() {
    for (due_ = std::min(end_, due_ + step_bytes_); next_ < due_; next_ += pace_) {
      const std::byte* line = next_ + (next_ < turn_ ? 0 : jump_);
      fetch_line(line);
#pragma GCC unroll 4
      for (const int64_t offset : offsets_) {
        fetch_line(line + offset);
      }
    }
  }

  // For a copy that was made to stay in registers.
  void catch_up_with(const Lookahead& copy) {
    next_ = copy.next_;
    due_ = copy.due_;
  }

 private:
  const std::byte* next_ = nullptr;
  const std::byte* due_ = nullptr;
  const std::byte* end_ = nullptr;
  const std::byte* turn_ = nullptr;
  int64_t jump_ = 0;
  int64_t step_bytes_ = 0;
  int64_t pace_ = line_bytes;
  std::array<int64_t, panel_strips - 1> offsets_{};
};

}  // namespace shardlm
