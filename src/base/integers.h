// Integer ranges and rounding.
#pragma once

#include <cstdint>

namespace shardlm {

// The integers from `begin` up to, and without, `end`.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr bool empty() const { return end == begin; }
  constexpr bool contains(int64_t index) const { return begin <= index && index < end; }
  constexpr Range scaled(int64_t factor) const { return {begin * factor, end * factor}; }
  bool operator==(const Range&) const = default;
};

constexpr int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return divide_up(value, multiple) * multiple;
}

constexpr int64_t mebibyte = int64_t{1} << 20;

}  // namespace shardlm
