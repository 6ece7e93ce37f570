// Llama 4's way to keep attention sharp in a long context: queries grow with their position.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "base/integers.h"

namespace shardlm {

// A query is multiplied by 1 + rate * log(1 + floor(position / period)).
struct QueryGrowth {
  float rate = 0;
  int64_t period = 1;

  // Calls `visit(rows, factor)` for each run of rows with one factor, unless that is 1.
  template <class Visit>
  void for_each_run(std::span<const int32_t> positions, const Visit& visit) const {
    for (Range rows; rate != 0 && rows.end < std::ssize(positions);) {
      rows.begin = rows.end;
      const int64_t periods = positions[rows.begin] / period;
      while (rows.end < std::ssize(positions) && positions[rows.end] / period == periods)
        ++rows.end;
      if (periods == 0) continue;
      // In f64, so that hosts with unlike C libraries round to the same f32.
      visit(rows, static_cast<float>(1 + (rate * std::log1p(static_cast<double>(periods)))));
    }
  }
};

}  // namespace shardlm
