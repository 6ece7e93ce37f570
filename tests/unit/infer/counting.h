// Prompts of distinct tokens, for the tests of the scheduler and its caches.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace shardlm {

// `start`, and then `count` tokens that rise from `first`.
inline std::vector<int32_t> counting(int64_t count, int32_t first = 0,
                                     std::vector<int32_t> start = {}) {
  start.resize(start.size() + count);
  std::iota(start.end() - count, start.end(), first);
  return start;
}

}  // namespace shardlm
