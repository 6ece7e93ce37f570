// Memory that a product fetches bit by bit while it computes, for the work that comes after it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "device/cpu/strips.h"
#include "device/tensor.h"

namespace shardlm {

// Walks through the cache lines of a tensor, a share at a time.
class Prefetcher {
 public:
  Prefetcher() = default;

  // A share is the lines of `rows` rows, divided by `turns`.
  Prefetcher(const Tensor& tensor, int64_t rows, int64_t turns)
      : row_(tensor.data), stride_(tensor.stride_bytes()) {
    if (tensor.empty()) return;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(row_) | stride_) % line_bytes == 0;
    const int64_t lines_per_row = divide_up(tensor.row_bytes(), line_bytes) + (is_aligned ? 0 : 1);
    last_byte_ = tensor.row_bytes() - 1;
    end_ = lines_per_row * line_bytes;
    left_ = lines_per_row * tensor.rows;
    share_ = divide_up(lines_per_row * rows, turns);
  }

  // How often to call next() in this turn.
  int64_t take_share() {
    const int64_t count = std::min(left_, share_);
    left_ -= count;
    return count;
  }

  const std::byte* next() {
    if (offset_ == end_) {
      offset_ = 0;
      row_ += stride_;
    }
    const std::byte* line = row_ + std::min(offset_, last_byte_);
    offset_ += line_bytes;
    return line;
  }

 private:
  const std::byte* row_ = nullptr;
  int64_t stride_ = 0;
  int64_t last_byte_ = 0;
  int64_t offset_ = 0;
  int64_t end_ = 0;
  int64_t left_ = 0;
  int64_t share_ = 0;
};

}  // namespace shardlm
