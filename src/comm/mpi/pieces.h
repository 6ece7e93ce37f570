// Moves a tensor through a bounded buffer. Its rows, laid end to end, are cut into pieces.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#include "base/split.h"
#include "device/cpu/streaming.h"
#include "device/tensor.h"

namespace shardlm {

inline int64_t dense_bytes(const Tensor& tensor) {
  return tensor.rows * tensor.row_bytes();
}

// The dense bytes of the largest share of the columns.
inline int64_t largest_share_bytes(const Tensor& tensor, const Split& columns) {
  int64_t widest = 0;
  for (int part = 0; part < columns.parts(); ++part) {
    widest = std::max(widest, columns.share(part).size());
  }
  return tensor.rows * widest * size_of(tensor.dtype);
}

// Up to `capacity` of a tensor's dense bytes, from `offset` on. Past their end it is empty.
class Piece {
 public:
  Piece(const Tensor& tensor, int64_t offset, int64_t capacity)
      : tensor_(tensor),
        offset_(offset),
        size_(std::clamp<int64_t>(dense_bytes(tensor) - offset, 0, capacity)) {}

  int64_t size() const { return size_; }

  void copy_to(std::byte* buffer) const {
    for_each_run([buffer](std::byte* run, int64_t position, int64_t bytes) {
      std::memcpy(buffer + position, run, bytes);
    });
  }

  // For another process to read. Long vectors go through memory; activations stay in the cache.
  void share_through(std::byte* buffer) const {
    if (tensor_.rows > 1 || tensor_.row_bytes() < mebibyte / 2) {
      copy_to(buffer);
    } else if (size_ > 0) {
      stream_bytes(buffer, tensor_.data + offset_, size_);
    }
  }

  void copy_from(const std::byte* buffer) const {
    for_each_run([buffer](std::byte* run, int64_t position, int64_t bytes) {
      std::memcpy(run, buffer + position, bytes);
    });
  }

  void or_from(const std::byte* buffer) const {
    for_each_run([buffer](std::byte* run, int64_t position, int64_t bytes) {
      combine(run, buffer + position, bytes, std::bit_or{});
    });
  }

  // For a tensor of f32.
  void add_from(const std::byte* buffer) const {
    tensor_.dtype == DType::f64 ? add_as<double>(buffer) : add_as<float>(buffer);
  }

 private:
  template <class Element>
  void add_as(const std::byte* buffer) const {
    for_each_run([buffer](std::byte* run, int64_t position, int64_t bytes) {
      combine(reinterpret_cast<Element*>(run), reinterpret_cast<const Element*>(buffer + position),
              bytes / int64_t{sizeof(Element)}, std::plus{});
    });
  }

  template <class Element, class Operation>
  static void combine(Element* __restrict target, const Element* __restrict source, int64_t count,
                      Operation operation) {
    // At -O2 the compiler makes vectors only of a loop whose length it knows.
    constexpr int64_t block = 64 / sizeof(Element);
    int64_t done = 0;
    for (; done + block <= count; done += block) {
      for (int64_t index = 0; index < block; ++index) {
        target[done + index] = operation(target[done + index], source[done + index]);
      }
    }
    for (; done < count; ++done) {
      target[done] = operation(target[done], source[done]);
    }
  }

  // A run is the part of one row that lies in this piece.
  template <class Visit>
  void for_each_run(Visit visit) const {
    if (size_ == 0) return;
    const int64_t row_bytes = tensor_.row_bytes();
    int64_t row = offset_ / row_bytes;
    int64_t skipped = offset_ % row_bytes;
    for (int64_t position = 0; position < size_; ++row) {
      const int64_t bytes = std::min(row_bytes - skipped, size_ - position);
      visit(tensor_.row(row) + skipped, position, bytes);
      position += bytes;
      skipped = 0;
    }
  }

  Tensor tensor_;
  int64_t offset_;
  int64_t size_;
};

}  // namespace shardlm
