// Weight matrices and KV pages. Each device lays them out as it likes within the same number of
// bytes, so memory can be planned without one.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/integers.h"
#include "device/weight_format.h"

namespace shardlm {

// Matrices are stored, and best cut, in strips of this many rows.
constexpr int64_t strip_rows = 16;

struct MatrixShape {
  // One for each output. A gated matrix has twice as many: all gate rows, then all value rows.
  int64_t outputs = 0;
  int64_t columns = 0;
  WeightFormat format = WeightFormat::f32;
  bool gated = false;

  constexpr int64_t rows() const { return gated ? 2 * outputs : outputs; }
  constexpr int64_t padded_rows() const { return round_up(outputs, strip_rows) * (gated ? 2 : 1); }
  constexpr int64_t padded_columns() const {
    return round_up(columns, traits_of(format).padding_columns);
  }
  constexpr int64_t row_bytes() const {
    const FormatTraits& traits = traits_of(format);
    if (is_coded(format)) return padded_columns() / traits.padding_columns * traits.coded_words * 4;
    int64_t words = 0;
    for (const int64_t each : {traits.columns_per_scale, traits.columns_per_factor_word}) {
      if (each > 0) words += divide_up(columns, each);
    }
    return (padded_columns() * traits.code_bits / 8) + (4 * words);
  }
  constexpr int64_t strip_bytes() const { return strip_rows * row_bytes(); }
  constexpr int64_t bytes() const { return padded_rows() / strip_rows * strip_bytes(); }
};

// `data` points to shape.bytes() bytes that start out as zeros, aligned to 256.
struct Matrix {
  MatrixShape shape;
  std::byte* data = nullptr;
  // Null, or for a quantized matrix a positive number for each column, on the device before any row
  // is. Weights are kept times it and inputs divided by it, which only moves the rounding: away
  // from the columns with large inputs.
  const float* column_scales = nullptr;
};

// The positions in a KV page. Position p of a sequence lives in its page p / page_tokens.
constexpr int64_t page_tokens = 64;

struct KvShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  // With i8, which only CPUs have, each key and each value has an f32 scale.
  DType dtype = DType::f32;

  constexpr int64_t padded_head_dim() const { return round_up(head_dim, 16); }
  // Of one head in one page.
  constexpr int64_t head_bytes() const {
    return 2 * page_tokens * ((padded_head_dim() * size_of(dtype)) + (dtype == DType::i8 ? 4 : 0));
  }
  constexpr int64_t page_bytes() const { return heads * head_bytes(); }
};

// One layer's pages, one after another. They start out as zeros, and are reused as they are.
struct KvPages {
  KvShape shape;
  std::byte* data = nullptr;
};

}  // namespace shardlm
