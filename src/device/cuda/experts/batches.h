// How a block finds its share of a step's choices, of which the host knows only the number.
#pragma once

#include <span>

#include "device/cuda/formats/rounded_input.h"
#include "device/cuda/team.h"
#include "device/ops/experts.h"

namespace shardlm::gpu {

// Some consecutive choices of one expert.
struct ChoiceBatch {
  int expert;
  // Numbered from the first choice of the kernel's experts, as its rows are.
  int first;
  // 0 if there is no such batch.
  int count;
  // The first one's row in the readied input, where each expert starts a tile.
  int ready_row;
};

// Consecutive experts of one format whose matrices are evenly spaced, and so are their column
// scales. A kernel then needs no table of addresses. A model's experts usually make one.
struct ExpertSpan {
  Matrix first;
  int64_t matrix_step = 0;
  int64_t scales_step = 0;
  int experts = 1;
  const int32_t* bounds = nullptr;
  // The first bound of all the kernel's experts.
  const int32_t* origin = nullptr;
  // At most so many choices fall on them.
  int most_choices = 0;

  // The longest that starts at `expert`.
  static ExpertSpan at(std::span<const Matrix> weights, const Choices& choices, int64_t rows,
                       int expert) {
    const auto distance = [](const void* from, const void* to) {
      return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
    };
    const int32_t* origin = choices.bounds.row<int32_t>(0);
    ExpertSpan span{.first = weights[expert],
                    .bounds = origin + expert,
                    .origin = origin,
                    .most_choices = static_cast<int>(rows)};
    for (const Matrix& next : weights.subspan(expert + 1)) {
      const int64_t matrices = distance(span.first.data, next.data);
      const int64_t scales = distance(span.first.column_scales, next.column_scales);
      if (next.shape.format != span.first.shape.format ||
          (next.column_scales == nullptr) != (span.first.column_scales == nullptr)) {
        break;
      }
      if (span.experts == 1) {
        span.matrix_step = matrices;
        span.scales_step = scales;
      }
      if (matrices != span.experts * span.matrix_step ||
          scales != span.experts * span.scales_step) {
        break;
      }
      ++span.experts;
    }
    return span;
  }

  int64_t most_batches(int size) const {
    return std::min<int64_t>(most_choices, (most_choices + (experts * (size - 1))) / size);
  }

  // With room to read a whole batch of that size from any expert's last tile on.
  int64_t ready_rows(int size) const {
    return round_up(most_choices, tile_tokens) + (experts * tile_tokens) + size;
  }

  GPU_FUNCTION const float* column_scales(int expert) const {
    return reinterpret_cast<const float*>(reinterpret_cast<const std::byte*>(first.column_scales) +
                                          (expert * scales_step));
  }

  // With each expert's choices cut into batches of `size`. The whole warp calls it.
  template <int size>
  GPU_FUNCTION ChoiceBatch find(int index) const {
    const int share = (experts + warp_lanes - 1) / warp_lanes;
    const int lowest = lane_index() * share;
    const int end = std::min(lowest + share, experts);
    const int first_choice = *origin;
    const auto batches_of = [&](int expert) {
      return (bounds[expert + 1] - bounds[expert] + size - 1) / size;
    };
    int own = 0;
    for (int expert = lowest; expert < end; ++expert) {
      own += batches_of(expert);
    }
    const auto [before, total] = count_in_warp(own);
    if (index >= total) return {};

    // The last expert that starts at or before the batch has it.
    uint32_t owner = 0;
    uint32_t owners_start = 0;
    for (int expert = lowest, start = before; expert < end; start += batches_of(expert++)) {
      owner = start <= index ? expert : owner;
      owners_start = start <= index ? start : owners_start;
    }
    const auto expert = static_cast<int>(warp_max_bits(owner));
    const int skipped = (index - static_cast<int>(warp_max_bits(owners_start))) * size;
    const int begin = bounds[expert] - first_choice;
    return {expert, begin + skipped,
            std::min(bounds[expert + 1] - bounds[expert] - skipped, int{size}),
            (((begin / tile_tokens) + expert) * tile_tokens) + skipped};
  }
};

// The rows of a tensor that belong to a batch.
GPU_FUNCTION Tensor rows_of(Tensor tensor, const ChoiceBatch& batch) {
  tensor.data += batch.first * tensor.stride * (tensor.dtype == DType::f32 ? 4 : 2);
  tensor.rows = batch.count;
  return tensor;
}

}  // namespace shardlm::gpu
