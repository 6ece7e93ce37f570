// Linear on a quantized matrix. A block's dot product is an exact integer, however it is reached;
// each lane scales and adds those from left to right.
#include <cstddef>

#include "device/cpu/quantized/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized/linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/panels-inl.h"
#include "device/cpu/quantized/dots-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// One block of some strips, times some tokens.
struct BlockProduct {
  const OperandBlock* operands;
  const std::byte* blocks;
  int64_t strip_bytes;
  int64_t parts;
  float* sums;
  bool is_first;
};

// `earlier` is `sums`, or zeros.
template <int Rows, int Vectors>
HWY_INLINE void add_scaled(const PartPlace& at, const OperandBlock* operands,
                           Integers (&dots)[Rows][Vectors], const float* earlier, float* sums) {
  Vector scales[Vectors];
#pragma GCC unroll 8
  for (int vector = 0; vector < Vectors; ++vector) {
    scales[vector] = hn::BitCast(floats, load_line(at.blocks + at.offset(vector), 0));
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const Vector input_scale = splat(operands[row].scale);
#pragma GCC unroll 8
    for (int vector = 0; vector < Vectors; ++vector) {
      const int64_t index = (row * panel_rows) + (vector * lanes);
      store(hn::MulAdd(hn::ConvertTo(floats, dots[row][vector]),
                       hn::Mul(scales[vector], input_scale), load(earlier + index)),
            sums + index);
    }
  }
}

// Takes whole tiles of rows, from one strip on.
template <WeightFormat Format, int Rows, int Strips>
HWY_NOINLINE void multiply_tiles(const BlockProduct& product, Range rows, int64_t strip,
                                 Lookahead& lookahead) {
  constexpr int vectors = Strips * strip_vectors;
  HWY_ALIGN static constexpr float zeros[Rows * panel_rows]{};
  const int64_t parts = product.parts;
  const int64_t strip_bytes = product.strip_bytes;
  const std::byte* blocks = product.blocks + (strip * strip_bytes);
  Lookahead ahead = lookahead;
  for (int64_t row = rows.begin; row < rows.end; row += Rows) {
    const OperandBlock* operands = product.operands + row;
    Integers dots[Rows][vectors];
#pragma GCC unroll 32
    for (int index = 0; index < Rows * vectors; ++index) {
      dots[index / vectors][index % vectors] =
          hn::Set(integers, Format == WeightFormat::q4 ? 0 : operands[index / vectors].start);
    }
    PartPlace at{blocks, blocks + header_bytes(Format, parts), strip_bytes, 0};
    for (; at.part < parts; ++at.part) {
      ahead.fetch();
      if constexpr (Format == WeightFormat::q4) {
        add_factored_part(at, operands, dots);
      } else {
        add_part<Format>(at, operands, dots);
      }
      at.codes += part_lines(Format) * line_bytes;
    }
    float* sums = product.sums + (row * panel_rows) + (strip * strip_rows);
    add_scaled(at, operands, dots, product.is_first ? zeros : sums, sums);
  }
  lookahead.catch_up_with(ahead);
}

// What the registers have room for, beside the decoding.
constexpr int most_decoded_dots = tile_vectors == 24 ? 12 : 8;
template <WeightFormat Format>
constexpr int most_dots = Format == WeightFormat::q8 && has_quad_sums ? 24 : most_decoded_dots;

template <WeightFormat Format>
constexpr int most_rows = std::min(6, most_dots<Format> / strip_vectors);

template <WeightFormat Format, int Rows>
constexpr int most_strips =
    std::bit_floor<unsigned>(std::min(panel_strips, most_dots<Format> / Rows / strip_vectors));

template <WeightFormat Format, int Rows, int Strips = most_strips<Format, Rows>>
HWY_INLINE void multiply_rows(const BlockProduct& product, Range rows, Range strips,
                              Lookahead& lookahead) {
  for (; strips.size() >= Strips; strips.begin += Strips) {
    multiply_tiles<Format, Rows, Strips>(product, rows, strips.begin, lookahead);
  }
  if constexpr (Strips > 1) {
    multiply_rows<Format, Rows, Strips / 2>(product, rows, strips, lookahead);
  }
}

template <WeightFormat Format, int Rows = most_rows<Format>>
HWY_INLINE void multiply_block(const BlockProduct& product, Range rows, int64_t strips,
                               Lookahead& lookahead) {
  const int64_t tiled_end = rows.end - (rows.size() % Rows);
  if (tiled_end > rows.begin) {
    multiply_rows<Format, Rows>(product, {rows.begin, tiled_end}, {0, strips}, lookahead);
  }
  if constexpr (Rows > 1) {
    if (tiled_end < rows.end) {
      multiply_block<Format, Rows - 1>(product, {tiled_end, rows.end}, strips, lookahead);
    }
  }
}

void multiply_widened(const BlockProduct& product, int64_t rows, int64_t strips,
                      Lookahead& lookahead) {
  constexpr int64_t wide_bytes = block_bytes(WeightFormat::q8);
  HWY_ALIGN_MAX std::byte wide[panel_strips * wide_bytes];
  for (int64_t strip = 0; strip < strips; ++strip) {
    const std::byte* block = product.blocks + (strip * product.strip_bytes);
    const std::byte* codes = block + header_bytes(WeightFormat::q4, product.parts);
    auto* target = reinterpret_cast<int32_t*>(wide + (strip * wide_bytes));
    hn::Store(load_line(block, 0), integers, target);
    for (int64_t part = 0; part < product.parts; ++part, codes += 2 * line_bytes) {
      const Widener widen = Widener::of(block, part);
#pragma GCC unroll 4
      for (int quad = 0; quad < part_quads; ++quad) {
        target += strip_rows;
        hn::Store(widen(load_codes<WeightFormat::q4>(codes, quad)), integers, target);
      }
    }
  }
  multiply_block<WeightFormat::q8>(
      {product.operands, wide, wide_bytes, product.parts, product.sums, product.is_first},
      {0, rows}, strips, lookahead);
}

template <WeightFormat Format>
void project_as(const Linear& kernel, Operands operands, const LinearPiece& piece) {
  const MatrixShape shape = kernel.weights.shape;
  const int64_t strip_bytes = shape.strip_bytes();
  const int64_t rows = piece.tokens.size();
  const bool widens = Format == WeightFormat::q4 && widens_q4(operands.tokens);
  const int64_t tiles = divide_up(rows * panel_strips * strip_vectors,
                                  widens ? most_dots<WeightFormat::q8> : most_dots<Format>);
  project_panels(kernel, piece, block_bytes(Format),
                 [&](const PanelBlock& block, const PanelBlock& next, float* sums) {
                   const BlockProduct product{
                       operands.at(block.index, piece.tokens.begin), block.data, strip_bytes,
                       parts_in_block(shape, block.index),           sums,       block.index == 0};
                   Lookahead lookahead =
                       look_ahead(block, next, strip_bytes, rows, product.parts * tiles);
                   if (widens) {
                     multiply_widened(product, rows, block.strips, lookahead);
                   } else {
                     multiply_block<Format>(product, {0, rows}, block.strips, lookahead);
                   }
                 });
}

void project(const Linear& kernel, Operands operands, const LinearPiece& piece) {
  const WeightFormat format = kernel.weights.shape.format;
  if (format == WeightFormat::q8) project_as<WeightFormat::q8>(kernel, operands, piece);
  if (format == WeightFormat::q6) project_as<WeightFormat::q6>(kernel, operands, piece);
  if (format == WeightFormat::q4) project_as<WeightFormat::q4>(kernel, operands, piece);
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void project_quantized(Isa isa, const Linear& kernel, Operands operands, const LinearPiece& piece) {
  SHARDLM_BUILT_FOR(isa, project)(kernel, operands, piece);
}

}  // namespace shardlm
#endif
