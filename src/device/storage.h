// Weight matrices and KV pages. Each device lays them out as it likes within the same number of
// bytes, so memory can be planned without one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "base/dtype.h"
#include "base/integers.h"

namespace shardlm {

// q6 is only for the head of a q4 model. device/quantization.h says what their numbers mean.
enum class WeightFormat { f32, bf16, q8, q6, q4 };

constexpr bool is_quantized(WeightFormat format) {
  return format >= WeightFormat::q8;
}

// A quantized row is padded to whole groups, and cut into blocks, of which the last may be short.
constexpr int64_t group_columns = 64;
constexpr int64_t block_columns = 256;

// For each weight, without the scales.
constexpr int code_bits(WeightFormat format) {
  return std::array{32, 16, 8, 6, 4}.at(static_cast<size_t>(format));
}

// The type of the KV cache, and of activations whose only use is to be multiplied by a matrix.
constexpr DType activation_dtype(WeightFormat format) {
  return format == WeightFormat::f32 ? DType::f32 : DType::bf16;
}

constexpr std::string_view name_of(WeightFormat format) {
  return std::array{"f32", "bf16", "q8", "q6", "q4"}.at(static_cast<size_t>(format));
}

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
    return round_up(columns, is_quantized(format) ? group_columns : 8);
  }
  constexpr int64_t strip_bytes() const {
    // Words of 4 bytes: a scale for each block, and in q4 the factors of each two groups.
    const int64_t scales = is_quantized(format) ? divide_up(columns, block_columns) : 0;
    const int64_t factors = format == WeightFormat::q4 ? divide_up(columns, 2 * group_columns) : 0;
    return strip_rows * ((padded_columns() * code_bits(format) / 8) + (4 * (scales + factors)));
  }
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
  DType dtype = DType::f32;

  constexpr int64_t padded_head_dim() const { return round_up(head_dim, 16); }
  constexpr int64_t page_bytes() const {
    return 2 * heads * page_tokens * padded_head_dim() * size_of(dtype);
  }
};

// One layer's pages, one after another. They start out as zeros, and are reused as they are.
struct KvPages {
  KvShape shape;
  std::byte* data = nullptr;
};

}  // namespace shardlm
