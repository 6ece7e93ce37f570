// The products of matvec.h for matrices of f32, f16 and bf16, which are stored row by row.
#pragma once

#include "device/cuda/matmul/matvec.h"

namespace shardlm::gpu {

// A piece has 16 chunks of each row. Lane 4r + c takes one in each step, of rows r and r + 8.
template <class Stored, class InputElement = Stored>
struct FloatStrips {
  using Element = InputElement;
  using Input = FloatInput<Element>;

  static constexpr int steps = 4;
  static constexpr int chunk_columns = sizeof(Chunk) / sizeof(Stored);
  static constexpr int row_chunks = 4 * steps;
  static constexpr int piece_columns = row_chunks * chunk_columns;
  // With one chunk of padding, the lanes of a step meet in no bank.
  static constexpr int row_stride = row_chunks + 1;
  static constexpr int piece_bytes = strip_rows * row_stride * sizeof(Chunk);

  Tensor weights;  // with their padding

  constexpr int pieces() const {
    return static_cast<int>(divide_up(weights.columns, piece_columns));
  }

  GPU_FUNCTION void request(int strip, int piece, std::byte* slot) const {
    constexpr int rows_at_once = warp_lanes / row_chunks;
    const int row = lane_index() / row_chunks;
    const int chunk = lane_index() % row_chunks;
    const int column = (piece * piece_columns) + (chunk * chunk_columns);
    const bool is_inside = column < weights.columns;
    const Stored* source =
        row_of<Stored>(weights, (strip * strip_rows) + row) + (is_inside ? column : 0);
    Chunk* target = reinterpret_cast<Chunk*>(slot) + (row * row_stride) + chunk;
    GPU_UNROLL
    for (int offset = 0; offset < strip_rows; offset += rows_at_once) {
      start_copy(target + (offset * row_stride), source + (offset * weights.stride), is_inside);
    }
  }

  static GPU_FUNCTION int chunk_of(int step) {
    return (step / 2 * 8) + (lane_index() % 4 * 2) + (step % 2);
  }

  static GPU_FUNCTION Chunk weights_of(const std::byte* slot, int side, int step) {
    const int row = (lane_index() / 4) + (8 * side);
    return reinterpret_cast<const Chunk*>(slot)[(row * row_stride) + chunk_of(step)];
  }

  // A wider input has two chunks for each of the weights'.
  static GPU_FUNCTION Chunk input_of(const Input& input, int token, int piece, int step,
                                     int part = 0) {
    const int column = (piece * piece_columns) + (chunk_of(step) * chunk_columns);
    return column < input.columns ? reinterpret_cast<const Chunk*>(input.row(token) + column)[part]
                                  : Chunk{};
  }
};

// A strip times up to 8 * tiles tokens, on tensor cores. A sum may take its terms in any order, so
// a chunk's pairs go to the instruction as they lie, and the inputs' pairs likewise.
template <int tiles>
struct Bf16Product : FloatStrips<Bf16> {
  static constexpr int max_tokens = 8 * tiles;
  using Sums = std::array<Quad, tiles>;
  using Inputs = std::array<std::array<Chunk, steps>, tiles>;

  static GPU_FUNCTION Inputs read(const Input& input, int piece, int first_token, int tokens) {
    Inputs inputs{};
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      // The lanes of tokens past the last repeat it.
      const int token = first_token + std::min((8 * tile) + (lane_index() / 4), tokens - 1);
      GPU_UNROLL
      for (int step = 0; step < steps; ++step) {
        inputs[tile][step] = input_of(input, token, piece, step);
      }
    }
    return inputs;
  }

  static GPU_FUNCTION void add(Sums& sums, const std::byte* slot, int /*piece*/,
                               const Inputs& inputs) {
    GPU_UNROLL
    for (int step = 0; step < steps; ++step) {
      const Chunk upper = weights_of(slot, 0, step);
      const Chunk lower = weights_of(slot, 1, step);
      GPU_UNROLL
      for (int tile = 0; tile < tiles; ++tile) {
        const Chunk& input = inputs[tile][step];
        multiply_add(sums[tile], {{upper[0], lower[0], upper[1], lower[1]}}, input[0], input[1]);
        multiply_add(sums[tile], {{upper[2], lower[2], upper[3], lower[3]}}, input[2], input[3]);
      }
    }
  }

  static GPU_FUNCTION void write(const Sums& sums, float* target, int tokens) {
    write_tiles(sums, target, tokens);
  }
};

// For an input of f32.
template <class Stored>
struct WideProduct : FloatStrips<Stored, float> {
  using Strips = FloatStrips<Stored, float>;
  using Input = FloatInput<float>;

  static constexpr int max_tokens = 16;
  using Sums = std::array<std::array<float, 2>, max_tokens>;

  // The values would not fit the registers, so they are read as they are used.
  struct Inputs {
    Input input;
    int first_token;
    int tokens;
  };

  static GPU_FUNCTION Inputs read(const Input& input, int /*piece*/, int first_token, int tokens) {
    return {input, first_token, tokens};
  }

  static GPU_FUNCTION void add(Sums& sums, const std::byte* slot, int piece, const Inputs& inputs) {
    GPU_NO_UNROLL
    for (int turn = 0; turn < Strips::steps * parts; ++turn) {
      const int step = turn / parts;
      const int part = turn % parts;
      const std::array sides{widened(Strips::weights_of(slot, 0, step), part),
                             widened(Strips::weights_of(slot, 1, step), part)};
      GPU_UNROLL
      for (int token = 0; token < max_tokens; ++token) {
        if (token >= inputs.tokens) break;
        const Chunk input =
            Strips::input_of(inputs.input, inputs.first_token + token, piece, step, part);
        GPU_UNROLL
        for (int index = 0; index < 8; ++index) {
          float& sum = sums[token][index % 2];
          sum = fmaf(sides[index % 2][index / 2], float_from_bits(input[index / 2]), sum);
        }
      }
    }
  }

  static GPU_FUNCTION void write(const Sums& sums, float* target, int tokens) {
    GPU_UNROLL
    for (int index = 0; index < 2 * max_tokens; ++index) {
      const int token = index / 2;
      if (token >= tokens) break;
      const float sum = warp_sum<4>(sums[token][index % 2]);
      if (lane_index() % 4 == 0) {
        target[(token * strip_rows) + (lane_index() / 4) + (index % 2 * 8)] = sum;
      }
    }
  }

 private:
  static constexpr int parts = std::is_same_v<Stored, float> ? 1 : 2;

  static GPU_FUNCTION Quad widened(const Chunk& chunk, int part) {
    Quad values{};
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      if constexpr (parts == 1) {
        values[index] = float_from_bits(chunk[index]);
      } else {
        const uint32_t pair = part == 0 ? chunk[index / 2] : chunk[2 + (index / 2)];
        values[index] = widen_f16(static_cast<uint16_t>(pair >> (index % 2 * 16)));
      }
    }
    return values;
  }
};

using F32Product = WideProduct<float>;
using F16Product = WideProduct<uint16_t>;

}  // namespace shardlm::gpu
