// A view of rows of elements in some device's memory, and the Buffer that owns such memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/dtype.h"
#include "base/integers.h"

namespace shardlm {

// Rows are usually tokens. A vector has one row. A default Tensor stands for "none".
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
  // Elements from the start of one row to the start of the next.
  int64_t stride = 0;

  static Tensor dense(void* data, DType dtype, int64_t rows, int64_t columns) {
    return {static_cast<std::byte*>(data), dtype, rows, columns, columns};
  }

  bool empty() const { return rows == 0 || columns == 0; }
  int64_t row_bytes() const { return columns * size_of(dtype); }
  int64_t stride_bytes() const { return stride * size_of(dtype); }

  template <class Element = std::byte>
  Element* row(int64_t index) const {
    return reinterpret_cast<Element*>(data + (index * stride_bytes()));
  }

  Tensor slice_rows(Range range) const {
    return {row(range.begin), dtype, range.size(), columns, stride};
  }

  Tensor slice_columns(Range range) const {
    return {data + (range.begin * size_of(dtype)), dtype, rows, range.size(), stride};
  }
};

using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

}  // namespace shardlm
