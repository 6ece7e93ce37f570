// The CPU's layout of matrices and KV pages.
//
// A strip holds 16 rows, one in each lane of a 64-byte line. A line has one column of f32, or two
// adjacent columns of bf16 side by side in each lane. So a lane of an accumulator adds up one row
// from left to right, whatever the tile around it. A gated matrix alternates gate and value strips.
#pragma once

#include <cstddef>
#include <cstdint>

#include "device/storage.h"
#include "device/tensor.h"

namespace shardlm {

constexpr int64_t lane_bytes = 4;
constexpr int64_t line_bytes = strip_rows * lane_bytes;

// Where an element stands, counted in elements, among strips of `columns` columns.
template <class Element>
constexpr int64_t strip_offset(int64_t row, int64_t column, int64_t columns) {
  constexpr int64_t per_lane = lane_bytes / sizeof(Element);
  return (row / strip_rows * strip_rows * columns) + (column / per_lane * strip_rows * per_lane) +
         (row % strip_rows * per_lane) + (column % per_lane);
}

// One KV head's part of a page. Both are matrices in strips, so that attention is two products:
// the keys have a row for each position, and the values a row for each dimension.
template <class Element>
struct PageHead {
  PageHead(const KvPages& pages, int64_t page, int64_t head)
      : keys(reinterpret_cast<Element*>(pages.data + (page * pages.shape.page_bytes()) +
                                        (head * pages.shape.head_bytes()))),
        values(keys + (page_tokens * pages.shape.padded_head_dim())) {}

  // Only for bytes: the keys' scales, and then the values'.
  float* scales() const { return reinterpret_cast<float*>(values + (values - keys)); }

  Element* keys;
  Element* values;
};

struct RowPlace {
  std::byte* strip = nullptr;
  int64_t lane = 0;
};

inline RowPlace find_row(const Matrix& matrix, int64_t row) {
  const MatrixShape& shape = matrix.shape;
  const int64_t output = row % shape.outputs;
  const int64_t strip = (output / strip_rows * (shape.gated ? 2 : 1)) + (row / shape.outputs);
  return {matrix.data + (strip * shape.strip_bytes()), output % strip_rows};
}

}  // namespace shardlm
