// TransposeWeights. A block here has a line of 16 floats for each column, so that mixing it and
// rounding it take no step across lanes.
#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/transpose.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/formats/block_format-inl.h"
#include "device/cpu/formats/hadamard-inl.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/matmul/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// The Hadamard transform's stages among each `Count` lines that are `distance` apart.
template <int Count>
HWY_INLINE void mix_stages(float* lines, int64_t columns, int64_t distance) {
  const int64_t step = distance * strip_rows;
  for (float* group = lines; group < lines + (columns * strip_rows); group += Count * step) {
    for (float* first = group; first < group + step; first += lanes) {
      Vector vectors[Count];
#pragma GCC unroll 8
      for (int index = 0; index < Count; ++index) {
        vectors[index] = load(first + (index * step));
      }
      mix_vectors(vectors);
#pragma GCC unroll 8
      for (int index = 0; index < Count; ++index) {
        store(vectors[index], first + (index * step));
      }
    }
  }
}

HWY_NOINLINE void mix_lines(float* lines, int64_t columns) {
  mix_stages<8>(lines, columns, 1);
  mix_stages<8>(lines, columns, 8);
  if (mixing_order(columns) == 2 * group_columns) mix_stages<2>(lines, columns, group_columns);
  if (mixing_order(columns) == 4 * group_columns) mix_stages<4>(lines, columns, group_columns);
}

// Stores mixed lines as a block of q8. Magnitudes are compared as bits, so that NaN wins.
void round_lines(const float* lines, int64_t columns, std::byte* block) {
  const Vector raised = splat(rounder + static_cast<float>(zero_code(WeightFormat::q8)));
  for (int64_t lane = 0; lane < strip_rows; lane += lanes) {
    const auto at = [&](int64_t column)
                        HWY_ATTR { return load(lines + (column * strip_rows) + lane); };
    const auto size = [&](int64_t column)
                          HWY_ATTR { return hn::BitCast(integers, hn::Abs(at(column))); };
    Integers largest = hn::Zero(integers);
    for (int64_t column = 0; column < columns; column += 4) {
      largest = hn::Max(largest, hn::Max(hn::Max(size(column), size(column + 1)),
                                         hn::Max(size(column + 2), size(column + 3))));
    }
    const Vector scale = hn::Div(hn::BitCast(floats, largest), splat(127));
    const Vector inverse =
        hn::IfThenElseZero(hn::Gt(scale, splat(1e-30F)), hn::Div(splat(1), scale));
    const auto code = [&](int64_t column) HWY_ATTR {
      return hn::BitCast(integers, hn::MulAdd(at(column), inverse, raised));
    };
    float* target = reinterpret_cast<float*>(block) + lane;
    store(scale, target);
    for (int64_t column = 0; column < columns; column += 4) {
      // Below its exponent and the rounder's own bit, a code has only its byte.
      const Integers low = hn::And(hn::Or(code(column), hn::ShiftLeft<8>(code(column + 1))),
                                   hn::Set(integers, 0xFFFF));
      const Integers high =
          hn::Or(hn::ShiftLeft<16>(code(column + 2)), hn::ShiftLeft<24>(code(column + 3)));
      store(hn::BitCast(floats, hn::Or(low, high)), target += strip_rows);
    }
  }
}

struct TransposeScratch {
  // The spare line spreads the strips over the cache's sets.
  alignas(line_bytes) float strips[block_columns / strip_rows][block_columns + 1][strip_rows];
  alignas(line_bytes) float lines[block_columns][strip_rows];
};

// From 16 columns of the strips, a line for each of `rows` rows, with the signs of mixing.
void turn_columns(int64_t first_column, int64_t rows, TransposeScratch& scratch) {
  for (int64_t row = 0; row < rows; row += lanes) {
    const Vector signs = load(&column_signs[row]);
    for (int64_t column = 0; column < strip_rows; column += lanes) {
      const auto* source = &scratch.strips[row / strip_rows][first_column + column];
      Vector square[lanes];
#pragma GCC unroll 16
      for (int index = 0; index < lanes; ++index) {
        square[index] = hn::Mul(load(&source[index][row % strip_rows]), signs);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int index = 0; index < lanes; ++index) {
        store(square[index], &scratch.lines[row + index][column]);
      }
    }
  }
}

// One of the weights' blocks of columns, for the rows that make one of the output's.
void transpose_block(const TransposeWeights& kernel, const FormatKernels& format,
                     int64_t source_block, int64_t target_block, TransposeScratch& scratch) {
  const MatrixShape& target = kernel.output.shape;
  const Range rows = block_of({0, target.columns}, block_columns, target_block);
  const int64_t padded_rows = columns_in_block(target, target_block);
  for (int64_t row = 0; row < padded_rows; row += strip_rows) {
    float* lines = scratch.strips[row / strip_rows][0];
    if (row < rows.size()) {
      const RowPlace place = find_row(kernel.weights, kernel.first_row + rows.begin + row);
      format.unpack_block(kernel.weights, place.strip, source_block, lines);
    } else {
      std::fill_n(lines, block_columns * strip_rows, 0.0F);
    }
  }
  const Range columns = block_of({0, target.outputs}, block_columns, source_block);
  for (int64_t column = 0; column < columns.size(); column += strip_rows) {
    turn_columns(column, padded_rows, scratch);
    mix_lines(scratch.lines[0], padded_rows);
    round_lines(scratch.lines[0], padded_rows,
                find_row(kernel.output, columns.begin + column).strip +
                    (target_block * block_bytes(WeightFormat::q8)));
  }
}

}  // namespace

void unmix_lines(const Matrix& matrix, int64_t block, float* lines) {
  const int64_t columns = columns_in_block(matrix.shape, block);
  mix_lines(lines, columns);

  const int64_t first = block * block_columns;
  const int64_t count = std::min(columns, matrix.shape.columns - first);
  const Vector share = splat(1 / static_cast<float>(mixing_order(columns)));
  HWY_ALIGN float factors[block_columns];
  for (int64_t column = 0; column < count; column += lanes) {
    Vector factor = hn::Mul(load(&column_signs[column]), share);
    if (matrix.column_scales != nullptr) {
      factor = hn::Div(factor, hn::LoadNOr(splat(1), floats, matrix.column_scales + first + column,
                                           count - column));
    }
    store(factor, factors + column);
  }
  for (int64_t column = 0; column < count; ++column, lines += strip_rows) {
    for (int64_t lane = 0; lane < strip_rows; lane += lanes) {
      store(hn::Mul(load(lines + lane), splat(factors[column])), lines + lane);
    }
  }
}

void run_on_cpu(const TransposeWeights& kernel, KernelContext& context) {
  const FormatKernels format = context.format_of(kernel.weights);
  const int64_t blocks = block_count(kernel.weights.shape);
  context.for_each_with<TransposeScratch>(
      blocks * block_count(kernel.output.shape), [&](int64_t task, TransposeScratch& scratch) {
        transpose_block(kernel, format, task % blocks, task / blocks, scratch);
      });
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
