// Deals out aligned pieces of one block of device memory. Over no memory it only counts, so the
// code that lays memory out also tells how much to allocate.
#pragma once

#include <algorithm>

#include "base/error.h"
#include "device/tensor.h"

namespace shardlm {

class Arena {
 public:
  explicit Arena(std::byte* memory, int64_t capacity_bytes = INT64_MAX)
      : memory_(memory), capacity_bytes_(capacity_bytes) {}

  std::byte* take(int64_t bytes) {
    std::byte* piece = memory_ == nullptr ? nullptr : memory_ + used_bytes_;
    used_bytes_ += round_up(bytes, 256);
    invariant(used_bytes_ <= capacity_bytes_, "a pass takes no more memory than its rehearsal");
    peak_bytes_ = std::max(peak_bytes_, used_bytes_);
    return piece;
  }

  Tensor take(DType dtype, int64_t rows, int64_t columns) {
    return Tensor::dense(take(rows * columns * size_of(dtype)), dtype, rows, columns);
  }

  int64_t used_bytes() const { return used_bytes_; }
  int64_t peak_bytes() const { return peak_bytes_; }

  // Takes back what was dealt out since used_bytes() had that value.
  void rewind(int64_t used_bytes) { used_bytes_ = used_bytes; }

 private:
  std::byte* memory_;
  int64_t capacity_bytes_;
  int64_t used_bytes_ = 0;
  int64_t peak_bytes_ = 0;
};

}  // namespace shardlm
