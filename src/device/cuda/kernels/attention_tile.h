// The parts that attention on tensor cores is made of: bf16 pages streamed through shared memory,
// and a warp's running softmax for its queries. `dim` is the most that Heads::width may be.
#pragma once

#include "device/cuda/kernels/common.h"
#include "device/cuda/kernels/heads.h"

namespace shardlm::gpu {

constexpr int tile_queries = 16;

// The padding puts eight consecutive rows in different banks.
constexpr int buffer_stride(int dim) {
  return dim + 8;
}

// Two buffers, so that one page arrives while the block works on the other.
template <int dim, int threads>
struct PageStream {
  static constexpr int stride = buffer_stride(dim);
  static constexpr int buffer_elements = 2 * page_keys * stride;
  static constexpr int64_t shared_bytes = 2 * buffer_elements * sizeof(Bf16);

  const Heads<Bf16>& heads;
  Run run;
  int kv_head;
  // Slots from this position on may hold anything, so they are read as zeros.
  int end_position;

  // The page's keys. Its values follow page_keys rows later.
  static GPU_FUNCTION Bf16* buffer(int page) {
    return static_cast<Bf16*>(shared_memory()) + (page % 2 * buffer_elements);
  }

  GPU_FUNCTION void request(int page) const {
    constexpr int row_chunks = dim / 8;
    constexpr int rows_at_once = threads / row_chunks;
    const int column = thread_index() % row_chunks * 8;
    const int first_row = thread_index() / row_chunks;
    const bool has_column = column < heads.width;
    const int filled_rows = has_column ? end_position - (page * page_keys) : 0;
    const Bf16* source = heads.keys_of(run, page, kv_head) + (has_column ? column : 0);
    GPU_UNROLL
    for (int offset = 0; offset < 2 * page_keys; offset += rows_at_once) {
      const int row = first_row + offset;
      start_copy(buffer(page) + (row * stride) + column, source + (row * heads.width),
                 first_row + (offset % page_keys) < filled_rows);
    }
  }

  // Waits for a page that was requested, and requests the next if it is before `end_page`.
  GPU_FUNCTION const Bf16* receive(int page, int end_page) const {
    finish_copies();
    sync_block();
    if (page + 1 < end_page) {
      request(page + 1);
    }
    return buffer(page);
  }
};

// A warp's tiles of 16 queries, which share each load of keys and values. Lane 4r + c holds columns
// 2c and 2c + 1 of every 8, for the queries r, r + 8 and so on, which are called its sides.
template <int dim, int tiles>
struct QueryTiles {
  static constexpr int sides = 2 * tiles;

  // For each tile and each 8 columns: a pair for the tile's first side, then one for its second.
  template <int columns>
  using Fragments = std::array<std::array<Quad, columns / 8>, tiles>;

  std::array<std::array<Chunk, dim / 16>, tiles> queries;
  Fragments<dim> sums{};
  std::array<float, sides> max;
  std::array<float, sides> weight{};  // of this lane's keys

  static GPU_FUNCTION int row_of_side(int side) { return (lane_index() / 4) + (8 * side); }
  // The column of this lane's `index`th value on a side.
  static GPU_FUNCTION int column_of(int index) {
    return (index / 2 * 8) + (lane_index() % 4 * 2) + (index % 2);
  }

  template <class AnyFragments>
  static GPU_FUNCTION auto& value_at(AnyFragments& fragments, int side, int index) {
    return fragments[side / 2][index / 2][(side % 2 * 2) + (index % 2)];
  }

  // Rows from `rows` on and columns from `width` on count as zeros.
  GPU_FUNCTION QueryTiles(const Bf16* source, int64_t source_stride, int rows, int width) {
    GPU_UNROLL
    for (int side = 0; side < sides; ++side) {
      max[side] = -infinity;
      GPU_UNROLL
      for (int group = 0; group < dim / 8; ++group) {
        const int row = row_of_side(side);
        const int column = column_of(2 * group);
        uint32_t pair = 0;
        if (row < rows && column < width) {
          pair = *reinterpret_cast<const uint32_t*>(source + (row * source_stride) + column);
        }
        queries[side / 2][group / 2][(group % 2 * 2) + (side % 2)] = pair;
      }
    }
  }

  // Takes in `count` rows of a PageStream's buffer. If `is_masked`, a side sees only the span of
  // them that `seen_by` gives for it.
  template <int count, class SeenBy>
  GPU_FUNCTION void attend(const Bf16* keys, float scale, bool is_masked, SeenBy seen_by) {
    Fragments<count> scores = score<count>(keys, scale * log2_e);
    if (is_masked) {
      GPU_UNROLL
      for (int side = 0; side < sides; ++side) {
        const Span seen = seen_by(side);
        GPU_UNROLL
        for (int index = 0; index < count / 4; ++index) {
          const int key = column_of(index);
          if (key < seen.begin || key >= seen.end) value_at(scores, side, index) = -infinity;
        }
      }
    }
    GPU_UNROLL
    for (int side = 0; side < sides; ++side) {
      weigh<count>(scores, side);
    }
    add_values<count>(scores, keys + (page_keys * stride));
  }

 private:
  static constexpr int stride = buffer_stride(dim);

  template <int count>
  GPU_FUNCTION Fragments<count> score(const Bf16* keys, float scale) const {
    const int lane = lane_index();
    const Bf16* own = keys + (((lane % 8) + (lane / 16 * 8)) * stride) + (lane & 8);
    Fragments<count> scores{};
    GPU_UNROLL
    for (int step = 0; step < dim / 16; ++step) {
      GPU_UNROLL
      for (int group = 0; group < count / 16; ++group) {
        const Chunk pairs = load_matrices(own + (16 * group * stride) + (16 * step));
        GPU_UNROLL
        for (int tile = 0; tile < tiles; ++tile) {
          multiply_add(scores[tile][2 * group], queries[tile][step], pairs[0], pairs[1]);
          multiply_add(scores[tile][(2 * group) + 1], queries[tile][step], pairs[2], pairs[3]);
        }
      }
    }
    GPU_UNROLL
    for (int index = 0; index < sides * count / 4; ++index) {
      value_at(scores, index % sides, index / sides) *= scale;
    }
    return scores;
  }

  // Turns one side's scores into weights, and rescales its sums to the new maximum.
  template <int count>
  GPU_FUNCTION void weigh(Fragments<count>& scores, int side) {
    float new_max = max[side];
    GPU_UNROLL
    for (int index = 0; index < count / 4; ++index) {
      new_max = fmaxf(new_max, value_at(scores, side, index));
    }
    new_max = warp_max<4>(new_max);
    const float shift = shift_for(new_max);
    const float decay = power_of_two(max[side] - shift);
    max[side] = new_max;
    weight[side] *= decay;
    GPU_UNROLL
    for (int index = 0; index < count / 4; ++index) {
      float& value = value_at(scores, side, index);
      value = power_of_two(value - shift);
      weight[side] += value;
    }
    GPU_UNROLL
    for (int index = 0; index < dim / 4; ++index) {
      value_at(sums, side, index) *= decay;
    }
  }

  template <int count>
  GPU_FUNCTION void add_values(const Fragments<count>& weights, const Bf16* values) {
    const int lane = lane_index();
    const Bf16* own = values + (lane % 16 * stride) + (lane / 16 * 8);
    GPU_UNROLL
    for (int group = 0; group < count / 16; ++group) {
      std::array<Chunk, tiles> rounded;
      GPU_UNROLL
      for (int tile = 0; tile < tiles; ++tile) {
        const Quad& low = weights[tile][2 * group];
        const Quad& high = weights[tile][(2 * group) + 1];
        rounded[tile] = {{bf16_pair(low[0], low[1]), bf16_pair(low[2], low[3]),
                          bf16_pair(high[0], high[1]), bf16_pair(high[2], high[3])}};
      }
      GPU_UNROLL
      for (int step = 0; step < dim / 16; ++step) {
        const Chunk pairs = load_matrices_transposed(own + (16 * group * stride) + (16 * step));
        GPU_UNROLL
        for (int tile = 0; tile < tiles; ++tile) {
          multiply_add(sums[tile][2 * step], rounded[tile], pairs[0], pairs[1]);
          multiply_add(sums[tile][(2 * step) + 1], rounded[tile], pairs[2], pairs[3]);
        }
      }
    }
  }
};

}  // namespace shardlm::gpu
