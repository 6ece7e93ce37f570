// The formats f32, bf16 and f16. matmul/strips.h has their layout, and f16's is bf16's.
#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/floats.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/matmul/linear_panels-inl.h"
#include "device/cpu/norm/standardize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Rows are packed in pieces whose lines stay in the first-level cache until all 16 lanes are full.
constexpr int64_t piece_columns = 256;

// The lane that holds a row's first column.
std::byte* first_lane(const Matrix& matrix, int64_t row) {
  const auto [strip, lane] = find_row(matrix, row);
  return strip + (lane * lane_bytes);
}

void spread_over_lines(std::span<const std::byte> source, std::byte* lane) {
  const std::byte* next = source.data();
  for (size_t count = source.size() / lane_bytes; count > 0; --count) {
    std::memcpy(lane, next, lane_bytes);
    next += lane_bytes;
    lane += line_bytes;
  }
  if (source.size() % lane_bytes != 0) std::memcpy(lane, next, source.size() % lane_bytes);
}

void pack_piece(const Tensor& piece, DType stored, std::byte* lane) {
  const auto count = static_cast<size_t>(piece.columns);
  if (piece.dtype == stored) {
    spread_over_lines({piece.data, count * size_of(stored)}, lane);
    return;
  }
  std::array<float, piece_columns> wide;
  widen(piece.dtype, piece.data, {wide.data(), count});
  if (stored == DType::f32) {
    spread_over_lines(std::as_bytes(std::span(wide.data(), count)), lane);
    return;
  }
  std::array<uint16_t, piece_columns> narrow;
  std::transform(wide.data(), wide.data() + count, narrow.data(),
                 stored == DType::bf16 ? bf16_from_float : f16_from_float);
  spread_over_lines(std::as_bytes(std::span(narrow.data(), count)), lane);
}

void pack_rows(const Tensor& rows, const Matrix& matrix, int64_t first_row) {
  const DType stored = *traits_of(matrix.shape.format).element;
  for (int64_t column = 0; column < rows.columns; column += piece_columns) {
    const Tensor pieces =
        rows.slice_columns({column, std::min(rows.columns, column + piece_columns)});
    const int64_t line = column * size_of(stored) / lane_bytes;
    for (int64_t row = 0; row < rows.rows; ++row) {
      pack_piece(pieces.slice_rows({row, row + 1}), stored,
                 first_lane(matrix, first_row + row) + (line * line_bytes));
    }
  }
}

template <class Element>
void add_row(const Matrix& matrix, int64_t row, float* target) {
  const auto* lane = reinterpret_cast<const Element*>(first_lane(matrix, row));
  for (int64_t column = 0; column < matrix.shape.columns; ++column) {
    target[column] += hwy::ConvertScalarTo<float>(lane[strip_offset<Element>(0, column, 0)]);
  }
}

// Operands are rows of `Target`, padded with zeros. Rows an odd number of lines apart fall in
// different sets of the cache.
template <class Target>
int64_t operand_bytes(const MatrixShape& shape) {
  return (divide_up(shape.padded_columns() * int64_t{sizeof(Target)}, line_bytes) | 1) * line_bytes;
}

template <class Target>
Target* operand_row(const MatrixShape& shape, Operands operands, int64_t token) {
  return reinterpret_cast<Target*>(operands.data + (token * operand_bytes<Target>(shape)));
}

template <class Source, class Target>
void make_operand_row(const Norm& norm, const Source* source, int64_t count, Target* target) {
  if (norm.kind != NormKind::none) return normalize(norm, source, count, target);
  for (int64_t index = 0; index < count; index += lanes) {
    store(load(source + index, count - index), target + index, count - index);
  }
}

template <class Target>
void make_operands(const Linear& kernel, Range tokens, Operands operands) {
  const Tensor& input = kernel.input;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    auto* target = operand_row<Target>(kernel.weights.shape, operands, token);
    if (input.dtype == DType::f32) {
      make_operand_row(kernel.norm, input.row<float>(token), input.columns, target);
    } else {
      make_operand_row(kernel.norm, input.row<Bf16>(token), input.columns, target);
    }
    std::fill(target + input.columns, target + kernel.weights.shape.padded_columns(), Target{});
  }
}

template <class Target>
void gather_operands(const MatrixShape& shape, Operands source, const int32_t* tokens,
                     Operands target) {
  for (int64_t row = 0; row < target.tokens; ++row) {
    std::memcpy(operand_row<Target>(shape, target, row),
                operand_row<Target>(shape, source, tokens[row]),
                shape.padded_columns() * sizeof(Target));
  }
}

template <class Element>
void project(const Linear& kernel, Operands operands, const LinearPiece& piece) {
  constexpr int64_t block_bytes = 64 * line_bytes;
  constexpr int64_t column_bytes = strip_rows * sizeof(Element);
  const int64_t strip_bytes = kernel.weights.shape.strip_bytes();
  const int64_t rows = piece.tokens.size();
  using Target = Operand<Element>;
  const Target* first = operand_row<Target>(kernel.weights.shape, operands, piece.tokens.begin);
  const int64_t stride = operand_bytes<Target>(kernel.weights.shape) / int64_t{sizeof(Target)};
  project_panels(kernel, piece, block_bytes, tile_rows,
                 [&](const PanelBlock& block, const PanelBlock& next, float* sums) {
                   Lookahead lookahead =
                       look_ahead(block, next, strip_bytes, rows,
                                  fetches_in_product<Element>(rows, block.bytes, block.strips));
                   const Product<Element> product{
                       .operands = first + (block.index * block_bytes / column_bytes),
                       .operand_stride = stride,
                       .strips = reinterpret_cast<const Element*>(block.data),
                       .strip_columns = strip_bytes / column_bytes,
                       .depth = block.bytes / column_bytes,
                       .sums = sums,
                       .sum_stride = panel_rows,
                       .accumulate = block.index > 0,
                       .lookahead = &lookahead,
                   };
                   multiply(product, rows, block.strips);
                 });
}

// A block is widened to f32 in the first-level cache, and multiplied as that.
void project_f16(const Linear& kernel, Operands operands, const LinearPiece& piece) {
  constexpr int64_t block_lines = 32;
  const MatrixShape& shape = kernel.weights.shape;
  const int64_t strip_bytes = shape.strip_bytes();
  const int64_t rows = piece.tokens.size();
  const float* first = operand_row<float>(shape, operands, piece.tokens.begin);
  project_panels(
      kernel, piece, block_lines * line_bytes, 1,
      [&](const PanelBlock& block, const PanelBlock& next, float* sums) {
        const int64_t lines = block.bytes / line_bytes;
        Lookahead ahead = look_ahead(block, next, strip_bytes, rows, block.strips * lines);
        HWY_ALIGN float wide[panel_strips][2 * block_lines][strip_rows];
        for (int64_t strip = 0; strip < block.strips; ++strip) {
          const auto* words = reinterpret_cast<const int32_t*>(block.data + (strip * strip_bytes));
          for (int64_t line = 0; line < lines; ++line) {
            ahead.fetch();
            for (int64_t lane = 0; lane < strip_rows; lane += lanes) {
              const Integers pairs = hn::Load(integers, words + (line * strip_rows) + lane);
              store(low_f16(pairs), &wide[strip][2 * line][lane]);
              store(high_f16(pairs), &wide[strip][(2 * line) + 1][lane]);
            }
          }
        }
        multiply(Product<float>{.operands = first + (block.index * 2 * block_lines),
                                .operand_stride = operand_bytes<float>(shape) / lane_bytes,
                                .strips = &wide[0][0][0],
                                .strip_columns = 2 * block_lines,
                                .depth = 2 * lines,
                                .sums = sums,
                                .sum_stride = panel_rows,
                                .accumulate = block.index > 0},
                 rows, block.strips);
      });
}

template <class Element>
constexpr FormatKernels float_kernels{.pack = pack_rows,
                                      .add_row = add_row<Element>,
                                      .operand_bytes = operand_bytes<Operand<Element>>,
                                      .make_operands = make_operands<Operand<Element>>,
                                      .tokens_per_task = tokens_per_task,
                                      .gather_operands = gather_operands<Operand<Element>>,
                                      .multiply = project<Element>};

}  // namespace

FormatKernels format_kernels(FormatTag<WeightFormat::f32> /*format*/, bool /*has_dots*/) {
  return float_kernels<float>;
}

FormatKernels format_kernels(FormatTag<WeightFormat::bf16> /*format*/, bool /*has_dots*/) {
  return float_kernels<Bf16>;
}

FormatKernels format_kernels(FormatTag<WeightFormat::f16> /*format*/, bool /*has_dots*/) {
  FormatKernels kernels = float_kernels<float>;
  kernels.add_row = add_row<hwy::float16_t>;
  kernels.multiply = project_f16;
  return kernels;
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
