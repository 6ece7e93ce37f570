#include "infer/sample/pooler.h"

#include <algorithm>
#include <cmath>

namespace shardlm {
namespace {

// With the state number `count`, counted from 1.
double pooled(Pooling pooling, double so_far, double value, double count) {
  if (count == 1 || pooling == Pooling::last) return value;
  if (pooling == Pooling::first) return so_far;
  if (pooling == Pooling::max) return std::max(so_far, value);
  return so_far + (pooling == Pooling::weighted_mean ? count * value : value);
}

double pooling_divisor(Pooling pooling, double count) {
  if (pooling == Pooling::mean) return count;
  if (pooling == Pooling::sum_over_root) return std::sqrt(count);
  return pooling == Pooling::weighted_mean ? count * (count + 1) / 2 : 1;
}

}  // namespace

bool needs_every_state(std::span<const Pooling> poolings) {
  return std::ranges::any_of(poolings, [](Pooling each) { return each != Pooling::last; });
}

void Pooler::add(std::span<const float> state) {
  values_.resize(poolings_.size() * state.size());
  ++count_;
  auto value = values_.begin();
  for (const Pooling pooling : poolings_) {
    for (const float element : state) {
      *value = pooled(pooling, *value, element, count_);
      ++value;
    }
  }
}

std::vector<float> Pooler::result() const {
  const size_t width = values_.size() / poolings_.size();
  std::vector<float> vector(values_.size());
  for (size_t index = 0; index < vector.size(); ++index) {
    vector[index] =
        static_cast<float>(values_[index] / pooling_divisor(poolings_[index / width], count_));
  }
  return vector;
}

}  // namespace shardlm
