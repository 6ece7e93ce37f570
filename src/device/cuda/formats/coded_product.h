// One of GGUF's quantized types times a few tokens, as a Product of matmul/matvec.h. Tensor cores
// give each group's dot products as exact integers. Where a type's groups have integer factors, a
// whole block stays in integers.
#pragma once

#include "device/cuda/formats/coded_decoders.h"
#include "device/cuda/formats/grouped_input.h"
#include "device/cuda/matmul/matvec.h"

namespace shardlm::gpu {

// Lane 4r + c's share of one block of eight tokens.
struct GroupedShare {
  // Quad c of token r.
  std::array<Chunk, GroupedInput::lines> lines{};
  // Scale r of tokens 2c and 2c + 1, whose sums this lane has.
  std::array<float, 2> scales{};

  // The lanes of tokens past the last repeat it.
  static GPU_FUNCTION GroupedShare of(const GroupedInput& input, int block, int first_token,
                                      int last_token) {
    const int row = lane_index() / 4;
    const int quad = lane_index() % 4;
    GroupedShare share;
    GPU_UNROLL
    for (int line = 0; line < GroupedInput::lines; ++line) {
      share.lines[line] = input.levels(block, line, std::min(first_token + row, last_token), quad);
    }
    GPU_UNROLL
    for (int index = 0; index < 2; ++index) {
      const int token = std::min(first_token + (2 * quad) + index, last_token);
      share.scales[index] = input.scale(block, token, row);
    }
    return share;
  }

  GPU_FUNCTION uint32_t levels(int span) const { return lines[span / 4][span % 4]; }
};

// A piece is a block of 256 columns, or the units that a row has left.
template <WeightFormat format, int tiles>
struct CodedProduct {
  static_assert(tiles <= 2);

  using Decoder = DecoderOf<format>;
  using Input = GroupedInput;
  using Sums = std::array<Quad, tiles>;
  using Inputs = std::array<GroupedShare, tiles>;

  static constexpr int max_tokens = 8 * tiles;
  static constexpr int piece_units = block_columns / Decoder::unit_columns;
  static constexpr int unit_bytes = strip_rows * Decoder::unit_words * sizeof(uint32_t);
  static constexpr int piece_bytes = piece_units * unit_bytes;

  CodedStrips weights;

  constexpr int pieces() const { return (weights.units + piece_units - 1) / piece_units; }

  GPU_FUNCTION void request(int strip, int piece, std::byte* slot) const {
    const int64_t first_unit = (int64_t{strip} * weights.units) + (piece * piece_units);
    start_warp_copy<piece_bytes>(slot, weights.data + (first_unit * unit_bytes),
                                 units_of(piece) * unit_bytes);
  }

  static GPU_FUNCTION Inputs read(const Input& input, int piece, int first_token, int tokens) {
    Inputs inputs;
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      inputs[tile] =
          GroupedShare::of(input, piece, first_token + (8 * tile), first_token + tokens - 1);
    }
    return inputs;
  }

  GPU_FUNCTION void add(Sums& sums, const std::byte* slot, int piece, const Inputs& inputs) const {
    if constexpr (Decoder::has_factors) {
      add_block(sums, sides_of(slot), inputs);
    } else {
      GPU_UNROLL
      for (int unit = 0; unit < piece_units; ++unit) {
        // A short piece repeats its last unit, for which the input has zeros.
        const Sides sides = sides_of(slot + (std::min(unit, units_of(piece) - 1) * unit_bytes));
        add_group(sums, sides, 0, inputs, 2 * unit);
        add_group(sums, sides, 1, inputs, (2 * unit) + 1);
      }
    }
  }

  static GPU_FUNCTION void write(const Sums& sums, float* target, int tokens) {
    write_tiles(sums, target, tokens);
  }

 private:
  using Sides = std::array<Decoder, 2>;

  GPU_FUNCTION int units_of(int piece) const {
    return piece_units == 1 ? 1 : std::min(weights.units - (piece * piece_units), int{piece_units});
  }

  static GPU_FUNCTION Sides sides_of(const std::byte* unit) {
    const CodedWords words = CodedWords::of(unit, Decoder::unit_words, lane_index() / 4);
    const int quad = lane_index() % 4;
    return {Decoder{{{words.first, 0}, quad}}, Decoder{{{words.first, 1}, quad}}};
  }

  // Of the unit's `group`, and the input's `input_group`.
  static GPU_FUNCTION Dots dots_of(const Sides& sides, int group, const GroupedShare& input,
                                   int input_group) {
    Dots dots{};
    if constexpr (Decoder::group_spans == 1) {
      multiply_add(dots, sides[0].levels(group), sides[1].levels(group), input.levels(input_group));
    } else {
      const int span = 2 * group;
      const Chunk levels{{sides[0].levels(span), sides[1].levels(span), sides[0].levels(span + 1),
                          sides[1].levels(span + 1)}};
      multiply_add(dots, levels, input.levels(2 * input_group),
                   input.levels((2 * input_group) + 1));
    }
    return dots;
  }

  static GPU_FUNCTION void add_block(Sums& sums, const Sides& sides, const Inputs& inputs) {
    std::array<Dots, tiles> totals{};
    // The dot products of the input with the minimums, in two chains, as each step of a chain
    // waits for the one before: those of the tiles, or of a lone tile's even and odd spans.
    std::array<Dots, 2> shifts{};
    GPU_UNROLL
    for (int step = 0; step < Decoder::groups * tiles; ++step) {
      const int group = step / tiles;
      const int tile = step % tiles;
      const Dots dots = dots_of(sides, group, inputs[tile], group);
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        totals[tile][index] += dots[index] * sides[index / 2].factor(group);
      }
      if constexpr (Decoder::has_offset) {
        GPU_UNROLL
        for (int part = 0; part < Decoder::group_spans; ++part) {
          const int span = (group * Decoder::group_spans) + part;
          multiply_add(shifts[tiles == 1 ? span % 2 : tile], sides[0].minimums(group),
                       sides[1].minimums(group), inputs[tile].levels(span));
        }
      }
    }
    GPU_UNROLL
    for (int step = 0; step < 4 * tiles; ++step) {
      const int tile = step / 4;
      const int index = step % 4;
      const Decoder& side = sides[index / 2];
      float sum = side.scale() * Decoder::level_size * static_cast<float>(totals[tile][index]);
      if constexpr (Decoder::has_offset) {
        const int shift = shifts[tile][index] + (tiles == 1 ? shifts[1][index] : 0);
        sum = fmaf(side.offset(), static_cast<float>(shift), sum);
      }
      sums[tile][index] = fmaf(sum, inputs[tile].scales[index % 2], sums[tile][index]);
    }
  }

  static GPU_FUNCTION void add_group(Sums& sums, const Sides& sides, int group,
                                     const Inputs& inputs, int input_group) {
    // To the lane of this column that has the group's scales.
    const int lane_mask = (lane_index() & ~3) ^ (4 * input_group);
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const GroupedShare& input = inputs[tile];
      const std::array scales{shuffle_xor(input.scales[0] * Decoder::level_size, lane_mask),
                              shuffle_xor(input.scales[1] * Decoder::level_size, lane_mask)};
      const Dots dots = dots_of(sides, group, input, input_group);
      Dots input_sums{};
      if constexpr (Decoder::has_offset) {
        constexpr uint32_t ones = in_each_byte(1);
        multiply_add(input_sums, {{ones, ones, ones, ones}}, input.levels(2 * input_group),
                     input.levels((2 * input_group) + 1));
      }
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        const Decoder& side = sides[index / 2];
        float sum = side.scale(group) * static_cast<float>(dots[index]);
        if constexpr (Decoder::has_offset) {
          sum = fmaf(side.offset(group), static_cast<float>(input_sums[index % 2]), sum);
        }
        sums[tile][index] = fmaf(sum, scales[index % 2], sums[tile][index]);
      }
    }
  }
};

}  // namespace shardlm::gpu
