// What the formats with mixed blocks share: mixing rows of weights, restoring them, and
// normalizing, mixing and rounding a Linear's input.
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/blocks.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/formats/block_format-inl.h"
#include "device/cpu/formats/hadamard-inl.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/norm/standardize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

template <int Groups>
HWY_INLINE void mix_groups(float* block) {
  for (int64_t column = 0; column < group_columns; column += lanes) {
    Vector vectors[Groups];
#pragma GCC unroll 4
    for (int group = 0; group < Groups; ++group) {
      vectors[group] = load(block + (group * group_columns) + column);
    }
    mix_vectors(vectors);
#pragma GCC unroll 4
    for (int group = 0; group < Groups; ++group) {
      store(vectors[group], block + (group * group_columns) + column);
    }
  }
}

// Multiplies a block by its Hadamard matrix.
HWY_INLINE void transform(int64_t columns, float* block) {
  constexpr int count = group_columns / lanes;
  for (int64_t first = 0; first < columns; first += group_columns) {
    Vector vectors[count];
#pragma GCC unroll 16
    for (int index = 0; index < count; ++index) {
      vectors[index] = load(block + first + (index * lanes));
    }
    mix_lanes(vectors);
    mix_vectors(vectors);
#pragma GCC unroll 16
    for (int index = 0; index < count; ++index) {
      store(vectors[index], block + first + (index * lanes));
    }
  }
  if (mixing_order(columns) == 2 * group_columns) mix_groups<2>(block);
  if (mixing_order(columns) == 4 * group_columns) mix_groups<4>(block);
}

// Fills a block of `columns` with the `count` values that `read(column, left)` gives, and mixes it.
// Returns the largest magnitude. They are compared as bits, so that NaN wins.
template <class Read>
HWY_INLINE float mix_block(int64_t count, int64_t columns, float* block, const Read& read) {
  const auto fill = [&](int64_t column, int64_t left) HWY_ATTR {
    store(hn::Mul(read(column, left), load(&column_signs[column])), block + column);
  };
  int64_t column = 0;
  for (; column + lanes <= count; column += lanes) {
    fill(column, lanes);
  }
  for (; column < columns; column += lanes) {
    column < count ? fill(column, count - column) : store(splat(0), block + column);
  }
  transform(columns, block);
  Integers largest = hn::Zero(integers);
  for (const float* next = block; next < block + columns; next += 4 * lanes) {
    const auto size = [&](int64_t index) HWY_ATTR {
      return hn::BitCast(integers, hn::Abs(load(next + (index * lanes))));
    };
    largest = hn::Max(largest, hn::Max(hn::Max(size(0), size(1)), hn::Max(size(2), size(3))));
  }
  return std::bit_cast<float>(hn::ReduceMax(integers, largest));
}

template <class Element>
void quantize_block(const Element* weights, int64_t count, const Matrix& matrix, int64_t index,
                    std::byte* lane, StoreBlock* store_block) {
  const int64_t columns = columns_in_block(matrix.shape, index);
  HWY_ALIGN float mixed[block_columns];
  const float* column_scales = matrix.column_scales;
  const float size = mix_block(count, columns, mixed, [&](int64_t column, int64_t left) HWY_ATTR {
    const Vector value = load(weights + column, left);
    if (column_scales == nullptr) return value;
    return hn::Mul(value, load(column_scales + (index * block_columns) + column, left));
  });
  store_block(mixed, columns, size, lane);
}

void round_block(const float* mixed, int64_t columns, float size, RoundedInput& block) {
  const Vector inverse = splat(inverse_of(size / 127));
#pragma GCC unroll 4
  for (int64_t column = 0; column < columns; column += lanes) {
    store_low_bytes(hn::MulAdd(load(mixed + column), inverse, splat(rounder)),
                    block.levels.data() + column);
  }
  block.scale = size / static_cast<float>(127 * mixing_order(columns));
}

int32_t sum_levels(const RoundedInput& block, int64_t columns) {
  const hn::Repartition<uint64_t, Floats> words;
  auto raised = hn::Zero(words);
  for (int64_t column = 0; column < columns; column += lanes * lane_bytes) {
    const auto levels = hn::BitCast(unsigned_bytes, hn::LoadU(signed_bytes, &block.levels[column]));
    raised = hn::Add(raised, hn::SumsOf8(hn::Xor(levels, hn::Set(unsigned_bytes, 128))));
  }
  return static_cast<int32_t>(static_cast<int64_t>(hn::ReduceSum(words, raised)) - (128 * columns));
}

// `target_of(block)` says where each of those blocks goes.
template <class Element, class TargetOf>
void round_row(const Element* row, const Norm& norm, const Matrix& matrix, Range blocks,
               const TargetOf& target_of) {
  const MatrixShape shape = matrix.shape;
  const bool has_norm = norm.kind != NormKind::none;
  const Standardizer standardize =
      has_norm ? standardizer_of(norm, row, shape.columns) : Standardizer{};
  const float* weight = has_norm ? norm.weight.row<float>(0) : nullptr;
  const float* bias = has_norm && !norm.bias.empty() ? norm.bias.row<float>(0) : nullptr;
  const float* column_scales = matrix.column_scales;

  for (int64_t block = blocks.begin; block < blocks.end; ++block) {
    const int64_t first = block * block_columns;
    const int64_t count = std::min(block_columns, shape.columns - first);
    const int64_t columns = parts_in_block(shape, block) * part_columns;
    HWY_ALIGN float mixed[block_columns];
    const auto gather = [&](int64_t offset, int64_t left) HWY_ATTR {
      const int64_t column = first + offset;
      Vector value = load(row + column, left);
      if (weight != nullptr) value = hn::Mul(standardize(value), load(weight + column, left));
      if (bias != nullptr) value = hn::Add(value, load(bias + column, left));
      if (column_scales == nullptr) return value;
      return hn::Div(value, hn::LoadNOr(splat(1), floats, column_scales + column, left));
    };
    const float size = mix_block(count, columns, mixed, gather);
    round_block(mixed, columns, size, target_of(block));
  }
}

template <class TargetOf>
void round_token(const Tensor& input, int64_t token, const Norm& norm, const Matrix& matrix,
                 Range blocks, const TargetOf& target_of) {
  if (input.dtype == DType::f32) {
    round_row(input.row<float>(token), norm, matrix, blocks, target_of);
  } else {
    round_row(input.row<Bf16>(token), norm, matrix, blocks, target_of);
  }
}

}  // namespace

void pack_blocks(const Tensor& rows, const Matrix& matrix, int64_t first_row,
                 StoreBlock* store_block) {
  const MatrixShape shape = matrix.shape;
  const int64_t stored_bytes = block_bytes(shape.format);
  for (int64_t row = 0; row < rows.rows; ++row) {
    const auto [strip, lane] = find_row(matrix, first_row + row);
    for (int64_t index = 0; index < block_count(shape); ++index) {
      const int64_t first = index * block_columns;
      const int64_t count = std::min(block_columns, shape.columns - first);
      std::byte* target = strip + (index * stored_bytes) + (lane * lane_bytes);
      if (rows.dtype == DType::bf16) {
        quantize_block(rows.row<Bf16>(row) + first, count, matrix, index, target, store_block);
        continue;
      }
      std::array<float, block_columns> wide;
      widen(rows.dtype, rows.row(row) + (first * size_of(rows.dtype)),
            {wide.data(), static_cast<size_t>(count)});
      quantize_block(wide.data(), count, matrix, index, target, store_block);
    }
  }
}

void add_block_row(const Matrix& matrix, int64_t row, float* target, ReadLevels* read_levels) {
  const MatrixShape shape = matrix.shape;
  const auto [strip, lane] = find_row(matrix, row);
  for (int64_t index = 0; index < block_count(shape); ++index) {
    const std::byte* source = strip + (index * block_bytes(shape.format)) + (lane * lane_bytes);
    const int64_t parts = parts_in_block(shape, index);
    const int64_t columns = parts * part_columns;
    HWY_ALIGN float block[block_columns];
    read_levels(source, parts, block);
    transform(columns, block);
    float scale = 0;
    std::memcpy(&scale, source, lane_bytes);
    scale /= static_cast<float>(mixing_order(columns));
    const int64_t first = index * block_columns;
    for (int64_t column = 0; column < std::min(columns, shape.columns - first); ++column) {
      const float column_scale =
          matrix.column_scales == nullptr ? 1 : matrix.column_scales[first + column];
      target[first + column] += block[column] * column_signs[column] * scale / column_scale;
    }
  }
}

int64_t block_operand_bytes(const MatrixShape& shape) {
  return round_up(block_count(shape) * int64_t{sizeof(OperandBlock)}, line_bytes);
}

void make_block_operands(const Linear& kernel, Range tokens, Operands operands, int code_offset,
                         SumParts* sum_parts) {
  const MatrixShape shape = kernel.weights.shape;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (!kernel.has_rounded_input()) {
      round_token(
          kernel.input, token, kernel.norm, kernel.weights, {0, block_count(shape)},
          [&](int64_t block) -> RoundedInput& { return *operand_block(operands, block, token); });
    }
    for (int64_t block = 0; block < block_count(shape); ++block) {
      OperandBlock& operand = *operand_block(operands, block, token);
      if (kernel.has_rounded_input()) {
        static_cast<RoundedInput&>(operand) = kernel.input.row<RoundedInput>(token)[block];
      }
      const int64_t parts = parts_in_block(shape, block);
      operand.start =
          code_offset == 0 ? 0 : -code_offset * sum_levels(operand, parts * part_columns);
      if (sum_parts != nullptr) sum_parts(operand, parts);
    }
  }
}

void run_on_cpu(const RoundInput& kernel, KernelContext& context) {
  const auto round = [&](int64_t token) {
    auto* rounded = kernel.output.row<RoundedInput>(token);
    round_token(
        kernel.input, token, {}, kernel.weights, kernel.blocks,
        [&](int64_t block) -> RoundedInput& { return rounded[block - kernel.blocks.begin]; });
  };
  context.for_each_row(kernel.output, round, rounded_tokens_per_task);
}

void gather_block_operands(const MatrixShape& shape, Operands source, const int32_t* tokens,
                           Operands target) {
  for (int64_t block = 0; block < block_count(shape); ++block) {
    for (int64_t row = 0; row < target.tokens; ++row) {
      *operand_block(target, block, row) = *operand_block(source, block, tokens[row]);
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
