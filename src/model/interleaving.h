// An order that takes items from several groups in turn, as a GGUF file does for some heads.
#pragma once

#include <cstdint>

namespace shardlm {

// From index `first` on, it repeats for each `groups` groups of `members` items, of `width` indices
// each. Every group's first member comes first, then every second one, and so on.
struct Interleaving {
  int64_t groups = 1;
  int64_t members = 1;
  int64_t width = 1;
  int64_t first = 0;

  constexpr bool keeps_order() const { return groups == 1 || members == 1; }

  // Where an index goes.
  constexpr int64_t operator()(int64_t index) const {
    if (keeps_order() || index < first) return index;
    const int64_t item = (index - first) / width % (groups * members);
    return index + (((item % members * groups) + (item / members) - item) * width);
  }
};

}  // namespace shardlm
