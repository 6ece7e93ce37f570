// The parts that attention on tensor cores is made of: a warp's rows in the layout of its products,
// and its running softmax. `dim` is the most columns that a head may have.
#pragma once

#include "device/cuda/attention/row_streams.h"
#include "device/cuda/common.h"

namespace shardlm::gpu {

constexpr int tile_rows = 16;

// Sums for 16 columns of a tile, rounded to be the left factor of another product.
GPU_FUNCTION Chunk as_rows(const Quad& low, const Quad& high) {
  return {{bf16_pair(low[0], low[1]), bf16_pair(low[2], low[3]), bf16_pair(high[0], high[1]),
           bf16_pair(high[2], high[3])}};
}

// A warp's tiles of 16 rows, which share each load from a stream's buffer. Lane 4r + c holds
// columns 2c and 2c + 1 of every 8, for the rows r, r + 8 and so on, which are called its sides.
template <int dim, int tiles>
struct WarpTiles {
  static constexpr int sides = 2 * tiles;
  static constexpr int stride = StreamBuffers<dim>::stride;

  // In bf16.
  using Rows = std::array<std::array<Chunk, dim / 16>, tiles>;

  // For each tile and each 8 columns: a pair for the tile's first side, then one for its second.
  template <int columns>
  using Fragments = std::array<std::array<Quad, columns / 8>, tiles>;

  static GPU_FUNCTION int row_of_side(int side) { return (lane_index() / 4) + (8 * side); }
  // The column of this lane's `index`th value on a side.
  static GPU_FUNCTION int column_of(int index) {
    return (index / 2 * 8) + (lane_index() % 4 * 2) + (index % 2);
  }

  template <class AnyFragments>
  static GPU_FUNCTION auto& value_at(AnyFragments& fragments, int side, int index) {
    return fragments[side / 2][index / 2][(side % 2 * 2) + (index % 2)];
  }

  // The values `index` and `index + 1`, for an even index.
  template <class AnyRows>
  static GPU_FUNCTION auto& pair_at(AnyRows& rows, int side, int index) {
    return rows[side / 2][index / 4][(index / 2 % 2 * 2) + (side % 2)];
  }

  // Rows from `rows` on and columns from `width` on count as zeros.
  static GPU_FUNCTION Rows read(const Bf16* source, int64_t source_stride, int rows, int width) {
    Rows pairs;
    GPU_UNROLL
    for (int side = 0; side < sides; ++side) {
      GPU_UNROLL
      for (int index = 0; index < dim / 4; index += 2) {
        const int row = row_of_side(side);
        const int column = column_of(index);
        uint32_t pair = 0;
        if (row < rows && column < width) {
          pair = *reinterpret_cast<const uint32_t*>(source + (row * source_stride) + column);
        }
        pair_at(pairs, side, index) = pair;
      }
    }
    return pairs;
  }

  // Writes one side times `factor`. Pairs need an even width and an aligned target.
  static GPU_FUNCTION void write(const Fragments<dim>& sums, int side, float factor, Bf16* target,
                                 int width, bool stores_pairs) {
    GPU_UNROLL
    for (int index = 0; index < dim / 4; index += 2) {
      const int column = column_of(index);
      if (column >= width) continue;
      const float left = value_at(sums, side, index) * factor;
      const float right = value_at(sums, side, index + 1) * factor;
      if (stores_pairs) {
        *reinterpret_cast<uint32_t*>(target + column) = bf16_pair(left, right);
      } else {
        store(target + column, left);
        if (column + 1 < width) store(target + column + 1, right);
      }
    }
  }

  // The dot product of each own row with each of `count` rows of a buffer.
  template <int count>
  static GPU_FUNCTION Fragments<count> dots(const Rows& own, const Bf16* others) {
    const int lane = lane_index();
    const Bf16* first = others + (((lane % 8) + (lane / 16 * 8)) * stride) + (lane & 8);
    Fragments<count> sums{};
    GPU_UNROLL
    for (int step = 0; step < dim / 16; ++step) {
      GPU_UNROLL
      for (int group = 0; group < count / 16; ++group) {
        const Chunk pairs = load_matrices(first + (16 * group * stride) + (16 * step));
        GPU_UNROLL
        for (int tile = 0; tile < tiles; ++tile) {
          multiply_add(sums[tile][2 * group], own[tile][step], pairs[0], pairs[1]);
          multiply_add(sums[tile][(2 * group) + 1], own[tile][step], pairs[2], pairs[3]);
        }
      }
    }
    return sums;
  }

  // Adds `count` rows of a buffer to each row of the sums, with that row's weights as bf16.
  template <int count>
  static GPU_FUNCTION void add_weighted(Fragments<dim>& sums, const Fragments<count>& weights,
                                        const Bf16* others) {
    const int lane = lane_index();
    const Bf16* first = others + (lane % 16 * stride) + (lane / 16 * 8);
    GPU_UNROLL
    for (int group = 0; group < count / 16; ++group) {
      std::array<Chunk, tiles> rounded;
      GPU_UNROLL
      for (int tile = 0; tile < tiles; ++tile) {
        rounded[tile] = as_rows(weights[tile][2 * group], weights[tile][(2 * group) + 1]);
      }
      GPU_UNROLL
      for (int step = 0; step < dim / 16; ++step) {
        const Chunk pairs = load_matrices_transposed(first + (16 * group * stride) + (16 * step));
        GPU_UNROLL
        for (int tile = 0; tile < tiles; ++tile) {
          multiply_add(sums[tile][2 * step], rounded[tile], pairs[0], pairs[1]);
          multiply_add(sums[tile][(2 * step) + 1], rounded[tile], pairs[2], pairs[3]);
        }
      }
    }
  }

  // The dot products times `scale`, as exponents of two. If `is_masked`, those outside the span
  // that `seen_by` gives for a side are -infinity.
  template <int count, class SeenBy>
  static GPU_FUNCTION Fragments<count> score(const Rows& own, const Bf16* others, float scale,
                                             bool is_masked, SeenBy seen_by) {
    Fragments<count> scores = dots<count>(own, others);
    GPU_UNROLL
    for (int index = 0; index < sides * count / 4; ++index) {
      value_at(scores, index % sides, index / sides) *= scale * log2_e;
    }
    if (is_masked) mask<count>(scores, seen_by);
    return scores;
  }

  template <int count, class SeenBy>
  static GPU_FUNCTION void mask(Fragments<count>& scores, SeenBy seen_by) {
    GPU_UNROLL
    for (int side = 0; side < sides; ++side) {
      const Span seen = seen_by(side);
      GPU_UNROLL
      for (int index = 0; index < count / 4; ++index) {
        if (!seen.contains(column_of(index))) value_at(scores, side, index) = -infinity;
      }
    }
  }
};

// A warp's queries, and what they have gathered from the keys so far.
template <int dim, int tiles>
struct QueryTiles {
  using Tiles = WarpTiles<dim, tiles>;
  template <int columns>
  using Fragments = typename Tiles::template Fragments<columns>;

  typename Tiles::Rows queries;
  Fragments<dim> sums{};
  std::array<float, Tiles::sides> max;
  std::array<float, Tiles::sides> weight{};  // of this lane's keys

  // As in WarpTiles::read.
  GPU_FUNCTION QueryTiles(const Bf16* source, int64_t source_stride, int rows, int width)
      : queries(Tiles::read(source, source_stride, rows, width)) {
    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      max[side] = -infinity;
    }
  }

  // Takes in `count` keys of a stream's buffer, and their values.
  template <int count, class SeenBy>
  GPU_FUNCTION void attend(const Bf16* keys, float scale, bool is_masked, SeenBy seen_by) {
    auto scores = Tiles::template score<count>(queries, keys, scale, is_masked, seen_by);
    GPU_UNROLL
    for (int side = 0; side < Tiles::sides; ++side) {
      weigh<count>(scores, side);
    }
    Tiles::template add_weighted<count>(sums, scores, StreamBuffers<dim>::partner_of(keys));
  }

 private:
  // Turns one side's scores into weights, and rescales its sums to the new maximum.
  template <int count>
  GPU_FUNCTION void weigh(Fragments<count>& scores, int side) {
    float new_max = max[side];
    GPU_UNROLL
    for (int index = 0; index < count / 4; ++index) {
      new_max = fmaxf(new_max, Tiles::value_at(scores, side, index));
    }
    new_max = warp_max<4>(new_max);
    const float shift = shift_for(new_max);
    const float decay = power_of_two(max[side] - shift);
    max[side] = new_max;
    weight[side] *= decay;
    GPU_UNROLL
    for (int index = 0; index < count / 4; ++index) {
      float& value = Tiles::value_at(scores, side, index);
      value = power_of_two(value - shift);
      weight[side] += value;
    }
    GPU_UNROLL
    for (int index = 0; index < dim / 4; ++index) {
      Tiles::value_at(sums, side, index) *= decay;
    }
  }
};

}  // namespace shardlm::gpu
