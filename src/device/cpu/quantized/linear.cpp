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

constexpr int64_t wide_bytes = block_bytes(WeightFormat::q8);
// A piece that widens has at least this many.
constexpr int widening_rows = 4;

// Multiplies the first rows by a block of q4, and leaves that block at `wide` in q8's form. So
// widening takes the ports that the products leave idle.
template <int Strips>
HWY_NOINLINE void widen_in_tile(const BlockProduct& product, int64_t strip, std::byte* wide,
                                Lookahead& lookahead) {
  HWY_ALIGN static constexpr float zeros[widening_rows * panel_rows]{};
  const OperandBlock* operands = product.operands;
  const int64_t parts = product.parts;
  const std::byte* blocks = product.blocks + (strip * product.strip_bytes);
  PartPlace at{blocks, blocks + header_bytes(WeightFormat::q4, parts), product.strip_bytes, 0};
  const auto keep = [&](Integers values, int vector, int64_t line) HWY_ATTR {
    std::byte* target = wide + ((strip + vector) * wide_bytes) + (line * line_bytes);
    hn::Store(values, integers, reinterpret_cast<int32_t*>(target));
  };

  Lookahead ahead = lookahead;
  Integers dots[widening_rows][Strips];
#pragma GCC unroll 32
  for (int index = 0; index < widening_rows * Strips; ++index) {
    dots[index / Strips][index % Strips] = hn::Set(integers, operands[index / Strips].start);
    if (index < Strips) keep(load_line(blocks + at.offset(index), 0), index, 0);
  }
  for (; at.part < parts; ++at.part, at.codes += 2 * line_bytes) {
    ahead.fetch();
#pragma GCC unroll 4
    for (int vector = 0; vector < Strips; ++vector) {
      const Widener widen = Widener::of(blocks + at.offset(vector), at.part);
#pragma GCC unroll 4
      for (int quad = 0; quad < part_quads; ++quad) {
        const Integers codes =
            widen(load_codes<WeightFormat::q4>(at.codes + at.offset(vector), quad));
        keep(codes, vector, 1 + (at.part * part_quads) + quad);
#pragma GCC unroll 4
        for (int row = 0; row < widening_rows; ++row) {
          Integers& own = dots[row][vector];
          own = add_quad<WeightFormat::q8>(own, codes, quad_of(operands[row], at.part, quad));
          settle(own);
        }
      }
    }
  }
  float* sums = product.sums + (strip * strip_rows);
  add_scaled(at, operands, dots, product.is_first ? zeros : sums, sums);
  lookahead.catch_up_with(ahead);
}

// Only where a vector is a whole line, as it is with quad sums.
void multiply_widened(const BlockProduct& product, int64_t rows, int64_t strips,
                      Lookahead& lookahead) {
  HWY_ALIGN_MAX std::byte wide[panel_strips * wide_bytes];
  if (strips == panel_strips) {
    widen_in_tile<panel_strips>(product, 0, wide, lookahead);
  } else {
    for (int64_t strip = 0; strip < strips; ++strip) {
      widen_in_tile<1>(product, strip, wide, lookahead);
    }
  }
  multiply_block<WeightFormat::q8>(
      {product.operands, wide, wide_bytes, product.parts, product.sums, product.is_first},
      {widening_rows, rows}, strips, lookahead);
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
