// Random inputs for the properties that rc::check tests.
#pragma once

#include <rapidcheck.h>

#include <cstddef>
#include <vector>

namespace shardlm {

inline size_t draw(size_t limit) {
  return *rc::gen::resize(100, rc::gen::inRange<size_t>(0, limit));
}

// Up to `limit` draws from `parts`, one after another.
template <class Sequence>
Sequence draw_joined(const std::vector<Sequence>& parts, size_t limit) {
  Sequence joined;
  for (size_t count = draw(limit + 1); count > 0; --count) {
    const Sequence& part = parts[draw(parts.size())];
    joined.insert(joined.end(), part.begin(), part.end());
  }
  return joined;
}

}  // namespace shardlm
