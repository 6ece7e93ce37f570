// How the host folds a row of logits. Ranks that each hold whole blocks of a row need only send
// their block sums and their best logits, and get the bits that one rank would.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace shardlm {

constexpr int64_t logit_block = 256;

struct BlockSum {
  float maximum;
  // Of exp(logit - maximum). NaN if a logit is.
  float sum;
};

// log(sum(exp(logits))), from the blocks in order of id.
class LogSum {
 public:
  void add(BlockSum block) {
    if (block.maximum > maximum_) {
      sum_ *= std::exp(maximum_ - block.maximum);
      maximum_ = block.maximum;
    }
    sum_ += block.sum * std::exp(block.maximum - maximum_);
  }

  float value() const { return static_cast<float>(maximum_ + std::log(sum_)); }

 private:
  double maximum_ = std::numeric_limits<float>::lowest();
  double sum_ = 0;
};

// The largest values offered so far, in falling order. Of equals, the first offered comes first.
struct Leaders {
  int32_t* ids;
  float* values;
  int64_t capacity;
  int64_t count = 0;

  bool would_take(float value) const { return count < capacity || value > values[count - 1]; }

  void offer(int64_t id, float value) {
    if (!would_take(value)) return;
    count = std::min(capacity, count + 1);
    int64_t place = count - 1;
    for (; place > 0 && value > values[place - 1]; --place) {
      ids[place] = ids[place - 1];
      values[place] = values[place - 1];
    }
    ids[place] = static_cast<int32_t>(id);
    values[place] = value;
  }
};

}  // namespace shardlm
