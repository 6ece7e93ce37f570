// Linear on a quantized matrix. A block's dot product is an exact integer, however it is reached;
// each lane scales and adds those from left to right.
#include <cstddef>

#include "device/cpu/quantized/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized/linear.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/panels-inl.h"
#include "device/cpu/quantized/held_codes-inl.h"
#include "device/cpu/quantized/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Takes whole tiles of rows, from one strip on.
template <WeightFormat Format, int Rows, int Strips>
HWY_NOINLINE void multiply_tiles(const BlockProduct& product, Range rows, int64_t strip,
                                 Lookahead& lookahead) {
  constexpr int vectors = Strips * strip_vectors;
  const int64_t parts = product.parts;
  const PartPlace first = product.place(Format, strip * strip_rows);
  Lookahead ahead = lookahead;
  for (int64_t row = rows.begin; row < rows.end; row += Rows) {
    const OperandBlock* operands = product.operands + row;
    Integers dots[Rows][vectors];
#pragma GCC unroll 32
    for (int index = 0; index < Rows * vectors; ++index) {
      dots[index / vectors][index % vectors] =
          hn::Set(integers, Format == WeightFormat::q4 ? 0 : operands[index / vectors].start);
    }
    for (PartPlace at = first; at.part < parts; at.advance(Format)) {
      ahead.fetch();
      if constexpr (Format == WeightFormat::q4) {
        add_factored_part(at, operands, dots);
      } else {
        add_part<Format>(at, operands, dots);
      }
    }
    add_scaled(product, first, row, strip * strip_rows, dots);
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
  const OperandBlock* operands = product.operands;
  const int64_t parts = product.parts;
  PartPlace at = product.place(WeightFormat::q4, strip * strip_rows);
  const std::byte* blocks = at.blocks;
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
  for (; at.part < parts; at.advance(WeightFormat::q4)) {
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
  add_scaled(product, at, 0, strip * strip_rows, dots);
  lookahead.catch_up_with(ahead);
}

// Only where a vector is a whole line, as it is with quad sums.
[[maybe_unused]] void multiply_widened(const BlockProduct& product, int64_t rows, int64_t strips,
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

// Below these, preparing a block costs more than it saves.
constexpr int64_t least_passing_tokens = 14;
constexpr int64_t least_winograd_tokens = 32;

// In the way that suits the processor and the number of tokens. `look_ahead(calls)` makes the
// Lookahead for a way that calls it so often.
template <WeightFormat Format, class LookAhead>
HWY_INLINE void multiply_best(const BlockProduct& product, int64_t rows, int64_t strips,
                              bool widens, const LookAhead& look_ahead) {
  const auto for_tiles_of = [&](int dots) {
    return look_ahead(product.parts * divide_up(rows * panel_strips * strip_vectors, dots));
  };
  if constexpr (Format == WeightFormat::q4 && has_quad_sums) {
    if (widens) {
      Lookahead ahead = for_tiles_of(most_dots<WeightFormat::q8>);
      return multiply_widened(product, rows, strips, ahead);
    }
  } else if constexpr (Format == WeightFormat::q4) {
    if (rows >= least_passing_tokens) {
      Lookahead ahead = look_ahead(fetches_with_held_codes(rows, product.parts));
      return multiply_with_held_codes(product, rows, strips, ahead);
    }
  } else if constexpr (Format == WeightFormat::q8 && !has_quad_sums) {
    if (rows >= least_winograd_tokens) {
      const int64_t tiled = rows - (rows % winograd_rows);
      Lookahead ahead = look_ahead(fetches_by_winograd(tiled));
      multiply_by_winograd(product, tiled, strips, ahead);
      return multiply_block<Format>(product, {tiled, rows}, strips, ahead);
    }
  }
  Lookahead ahead = for_tiles_of(most_dots<Format>);
  multiply_block<Format>(product, {0, rows}, strips, ahead);
}

template <WeightFormat Format>
void project_as(const Linear& kernel, Operands operands, const LinearPiece& piece) {
  const MatrixShape shape = kernel.weights.shape;
  const int64_t strip_bytes = shape.strip_bytes();
  const int64_t rows = piece.tokens.size();
  project_panels(kernel, piece, block_bytes(Format),
                 [&](const PanelBlock& block, const PanelBlock& next, float* sums) {
                   const BlockProduct product{
                       operands.at(block.index, piece.tokens.begin), block.data, strip_bytes,
                       parts_in_block(shape, block.index),           sums,       block.index == 0};
                   multiply_best<Format>(product, rows, block.strips, widens_q4(operands.tokens),
                                         [&](int64_t calls) {
                                           return look_ahead(block, next, strip_bytes, rows, calls);
                                         });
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
