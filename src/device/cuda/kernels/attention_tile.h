// The parts that attention on tensor cores is made of: bf16 pages streamed through shared memory,
// and a warp's running softmax for 16 queries. `dim` is the most that Heads::width may be.
#pragma once

#include "device/cuda/kernels/common.h"
#include "device/cuda/kernels/heads.h"

namespace shardlm::gpu {

constexpr int tile_queries = 16;

// Two buffers, so that one page arrives while the block works on the other.
template <int dim, int threads>
struct PageStream {
  // The padding puts eight consecutive rows in different banks.
  static constexpr int64_t stride = dim + 8;
  static constexpr int64_t buffer_elements = 2 * page_tokens * stride;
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
      start_copy(buffer(page) + (row * stride) + column, source + ptrdiff_t{row * heads.width},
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

// Lane 4r + c holds columns 2c and 2c + 1 of every 8, for the queries r (its side 0) and r + 8.
template <int dim>
struct QueryTile {
  std::array<Chunk, dim / 16> queries;
  std::array<Quad, dim / 8> sums{};
  std::array<float, 2> max{-infinity, -infinity};
  std::array<float, 2> weight{};  // of this lane's keys

  static GPU_FUNCTION int row_of_side(int side) { return (lane_index() / 4) + (8 * side); }
  static GPU_FUNCTION int first_column() { return lane_index() % 4 * 2; }

  // Rows from `rows` on and columns from `width` on count as zeros.
  GPU_FUNCTION void load_queries(const Bf16* source, int64_t source_stride, int rows, int width) {
    GPU_UNROLL
    for (int index = 0; index < dim / 4; ++index) {
      const int row = row_of_side(index % 2);
      const int column = (index / 2 * 8) + first_column();
      const bool is_present = row < rows && column < width;
      queries[index / 4][index % 4] =
          is_present ? *reinterpret_cast<const uint32_t*>(source + (row * source_stride) + column)
                     : 0U;
    }
  }

  // Takes in `count` rows of a PageStream's buffer. If `is_masked`, each side sees only its span
  // of them.
  template <int count>
  GPU_FUNCTION void attend(const Bf16* keys, float scale, bool is_masked,
                           const std::array<Span, 2>& seen) {
    std::array<Quad, count / 8> scores = score<count>(keys);
    GPU_UNROLL
    for (int index = 0; index < count / 2; ++index) {
      scores[index / 4][index % 4] *= scale * log2_e;
    }
    if (is_masked) {
      GPU_UNROLL
      for (int index = 0; index < count / 2; ++index) {
        const int key = (index / 4 * 8) + first_column() + (index % 2);
        const Span span = seen[index % 4 / 2];
        if (key < span.begin || key >= span.end) {
          scores[index / 4][index % 4] = -infinity;
        }
      }
    }
    weigh<count>(scores, 0);
    weigh<count>(scores, 1);
    add_values<count>(scores, keys + (page_keys * stride));
  }

 private:
  static constexpr int64_t stride = dim + 8;

  template <int count>
  GPU_FUNCTION std::array<Quad, count / 8> score(const Bf16* keys) const {
    const int lane = lane_index();
    const Bf16* own = keys + (((lane % 8) + (lane / 16 * 8)) * stride) + ptrdiff_t{lane & 8};
    std::array<Quad, count / 8> scores{};
    GPU_UNROLL
    for (int64_t step = 0; step < dim / 16; ++step) {
      GPU_UNROLL
      for (int64_t group = 0; group < count / 16; ++group) {
        const Chunk pairs = load_matrices(own + (16 * group * stride) + (16 * step));
        multiply_add(scores[2 * group], queries[step], pairs[0], pairs[1]);
        multiply_add(scores[(2 * group) + 1], queries[step], pairs[2], pairs[3]);
      }
    }
    return scores;
  }

  // Turns one side's scores into weights, and rescales its sums to the new maximum.
  template <int count>
  GPU_FUNCTION void weigh(std::array<Quad, count / 8>& scores, int side) {
    const int first = 2 * side;
    float new_max = max[side];
    GPU_UNROLL
    for (int group = 0; group < count / 8; ++group) {
      new_max = fmaxf(new_max, fmaxf(scores[group][first], scores[group][first + 1]));
    }
    new_max = warp_max<4>(new_max);
    const float shift = shift_for(new_max);
    const float decay = power_of_two(max[side] - shift);
    max[side] = new_max;
    weight[side] *= decay;
    GPU_UNROLL
    for (int index = 0; index < count / 4; ++index) {
      float& value = scores[index / 2][first + (index % 2)];
      value = power_of_two(value - shift);
      weight[side] += value;
    }
    GPU_UNROLL
    for (int index = 0; index < dim / 4; ++index) {
      sums[index / 2][first + (index % 2)] *= decay;
    }
  }

  template <int count>
  GPU_FUNCTION void add_values(const std::array<Quad, count / 8>& weights, const Bf16* values) {
    const int lane = lane_index();
    const Bf16* own = values + (lane % 16 * stride) + ptrdiff_t{lane / 16 * 8};
    GPU_UNROLL
    for (int64_t group = 0; group < count / 16; ++group) {
      const Quad& low = weights[2 * group];
      const Quad& high = weights[(2 * group) + 1];
      const Chunk rounded{{bf16_pair(low[0], low[1]), bf16_pair(low[2], low[3]),
                           bf16_pair(high[0], high[1]), bf16_pair(high[2], high[3])}};
      GPU_UNROLL
      for (int64_t step = 0; step < dim / 16; ++step) {
        const Chunk pairs = load_matrices_transposed(own + (16 * group * stride) + (16 * step));
        multiply_add(sums[2 * step], rounded, pairs[0], pairs[1]);
        multiply_add(sums[(2 * step) + 1], rounded, pairs[2], pairs[3]);
      }
    }
  }
};

}  // namespace shardlm::gpu
