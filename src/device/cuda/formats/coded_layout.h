// The GPU's layout of GGUF's quantized types. It keeps the words of model/gguf/coded_rows.h.
//
// A strip is a run of units: the words of its 16 rows for each of the format's padding_columns. In
// a unit, a word of row r lies beside that of row r + 8 (its two sides), as one lane of a product
// takes both. Four such pairs make a line, and the unit has a line for each word of rows 0 to 3,
// and then for each word of rows 4 to 7. So half a warp reads four words of its rows from one run
// of memory, wherever they start, and with no bank conflict.
#pragma once

#include "device/cuda/common.h"
#include "device/storage.h"

namespace shardlm::gpu {

using WordPair = Vector<uint32_t, 2>;

// One row's words in one unit.
struct CodedWords {
  static constexpr int line_pairs = 4;

  const WordPair* first;
  int side;

  // Counted in pairs from the unit's start. `row` counts from the strip's.
  static GPU_FUNCTION int first_pair(int row, int unit_words) {
    return (row / 4 % 2 * unit_words * line_pairs) + (row % 4);
  }

  static GPU_FUNCTION CodedWords of(const std::byte* unit, int unit_words, int row) {
    return {reinterpret_cast<const WordPair*>(unit) + first_pair(row, unit_words), row / 8};
  }

  // It reads the pair as one integer, so that a lane with both sides loads it once.
  GPU_FUNCTION uint32_t operator[](int index) const {
    const uint64_t pair = reinterpret_cast<const uint64_t*>(first)[index * line_pairs];
    return static_cast<uint32_t>(side == 0 ? pair : pair >> 32);
  }
};

struct CodedStrips {
  std::byte* data;
  int unit_words;
  // In a strip.
  int units;

  static CodedStrips of(const Matrix& matrix) {
    const FormatTraits& traits = traits_of(matrix.shape.format);
    return {matrix.data, static_cast<int>(traits.coded_words),
            static_cast<int>(divide_up(matrix.shape.columns, traits.padding_columns))};
  }

  // `row` counts the padding of a gated matrix's first half.
  GPU_FUNCTION std::byte* unit(int64_t row, int index) const {
    const int64_t unit_bytes = strip_rows * unit_words * int64_t{sizeof(uint32_t)};
    return data + (((row / strip_rows * units) + index) * unit_bytes);
  }
};

}  // namespace shardlm::gpu
