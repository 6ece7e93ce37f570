// Attention with a token's keys dealt to several blocks, and within each to its warps. Each warp
// yields a partial result. These fold in warp order and then in block order, whichever ends first.
#pragma once

#include "device/cuda/attention/heads.h"
#include "device/cuda/common.h"

namespace shardlm::gpu {

// A partial result is a row of floats: `width` weighted sums of values, then the largest score,
// then the sum of the weights. Scores are in base 2.
constexpr int64_t partial_floats(int64_t width) {
  return width + 4;
}

// Four columns of a partial result.
struct PartialQuad {
  Quad sums{};
  float max = -infinity;
  float weight = 0;

  // Folds up to `most` rows that lie `stride` floats apart, with all their loads in flight.
  template <int most>
  static GPU_FUNCTION PartialQuad fold(const float* rows, int stride, int count, int width,
                                       int column) {
    std::array<PartialQuad, most> parts;
    PartialQuad total;
    GPU_UNROLL
    for (int index = 0; index < most; ++index) {
      const float* row = rows + (index * stride);
      if (index < count) parts[index] = {load_quad(row + column), row[width], row[width + 1]};
    }
    GPU_UNROLL
    for (const PartialQuad& part : parts) {
      total.max = fmaxf(total.max, part.max);
    }
    GPU_UNROLL
    for (const PartialQuad& part : parts) {
      const float factor = power_of_two(part.max - shift_for(total.max));
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        total.sums[index] = fmaf(part.sums[index], factor, total.sums[index]);
      }
      total.weight = fmaf(part.weight, factor, total.weight);
    }
    return total;
  }
};

// One block's part of a token's keys.
struct KeyShare {
  // Counted from the start of the sequence. Empty if the block is not needed.
  Span pages;
  int busy_blocks;
};

// The grid's z axis runs over the blocks that share a token's keys. Its length is fixed, so that a
// recorded step serves any context length.
struct KeySplit {
  static constexpr int most_blocks = 16;

  int blocks;
  float* partials;     // [tokens, query heads, blocks, partial_floats]
  uint32_t* counters;  // one for each set of blocks

  GPU_FUNCTION KeyShare share_of(Span positions) const {
    const int first = positions.begin / page_keys;
    const int end = ((positions.end - 1) / page_keys) + 1;
    const int each = (end - first + blocks - 1) / blocks;
    const int begin = std::min(first + (block_index().z * each), end);
    return {{begin, std::min(begin + each, end)}, (end - first + each - 1) / each};
  }

  // Takes the block's partial results, [warps, heads of `group`, partial_floats], to the output.
  template <int warps, class Element>
  GPU_FUNCTION void finish(const Heads<Element>& heads, const float* by_warp, int token, Span group,
                           int set, int busy_blocks) const {
    const int width = heads.width;
    const auto floats = static_cast<int>(partial_floats(width));
    const int group_heads = group.end - group.begin;
    const auto first_partial = [&](int head) {
      return partials + (((int64_t{token} * heads.query_heads()) + head) * blocks * floats);
    };

    for (int item = 4 * thread_index(); item < group_heads * width; item += 4 * block_threads()) {
      const int member = item / width;
      const int column = item % width;
      const auto part = PartialQuad::fold<warps>(by_warp + (member * floats), group_heads * floats,
                                                 warps, width, column);
      if (busy_blocks == 1) {
        write_output(heads, token, group.begin + member, column, part);
        continue;
      }
      float* row = first_partial(group.begin + member) + (block_index().z * floats);
      store(row + column, part.sums);
      if (column == 0) {
        row[width] = part.max;
        row[width + 1] = part.weight;
      }
    }
    if (busy_blocks == 1 || !is_last_to_arrive(counters + set, busy_blocks)) {
      return;
    }
    for (int item = 4 * thread_index(); item < group_heads * width; item += 4 * block_threads()) {
      const int head = group.begin + (item / width);
      const int column = item % width;
      write_output(
          heads, token, head, column,
          PartialQuad::fold<most_blocks>(first_partial(head), floats, busy_blocks, width, column));
    }
  }

 private:
  template <class Element>
  static GPU_FUNCTION void write_output(const Heads<Element>& heads, int token, int head,
                                        int column, const PartialQuad& whole) {
    Element* output =
        row_of<Element>(heads.attention.output, token) + (int64_t{head} * heads.head_dim());
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      if (column + index < heads.head_dim()) {
        store(output + column + index, quick_quotient(whole.sums[index], whole.weight));
      }
    }
  }
};

}  // namespace shardlm::gpu
