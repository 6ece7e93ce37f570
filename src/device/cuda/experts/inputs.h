// Readies the experts' input in a form of matmul/input.h, with a row for each choice.
#pragma once

#include "device/cuda/experts/batches.h"
#include "device/cuda/matmul/input.h"

namespace shardlm::gpu {

// A row of an input that needs no norm, and its expert's column scales or null.
struct ChosenRow {
  const Tensor& input;
  int row;
  const float* scales;

  // A warp readies so many blocks of it, or those up to its end.
  template <class Form>
  GPU_FUNCTION void ready(int first_block, int blocks, const Form& target, int target_row) const {
    const int end =
        std::min(first_block + blocks, static_cast<int>(divide_up(input.columns, block_columns)));
    std::array<Slice, 2> next = read(first_block);
    GPU_NO_UNROLL
    for (int block = first_block; block < end; ++block) {
      auto [values, divisors] = next;
      if (block + 1 < end) next = read(block + 1);
      if (scales != nullptr) {
        GPU_UNROLL
        for (int index = 0; index < slice_columns; ++index) {
          values[index] = quick_quotient(values[index], divisors[index]);
        }
      }
      target.write(target_row, block, values);
    }
  }

 private:
  GPU_FUNCTION std::array<Slice, 2> read(int block) const {
    const int first = slice_start(block);
    return {input.dtype == DType::f32 ? read_slice(row_of<float>(input, row), first, input.columns)
                                      : read_slice(row_of<Bf16>(input, row), first, input.columns),
            scales == nullptr ? Slice{} : read_slice(scales, first, input.columns, 1)};
  }
};

// A warp for each choice. The grid's y runs over its row's blocks.
template <class Form>
struct ReadyChoicesKernel {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;

  ExpertSpan span;
  Tensor input;
  // Each choice's, if the input has a row for each token. Null if it has one for each choice.
  const int32_t* tokens;
  int warp_blocks;
  Form target;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ChoiceBatch choice = span.find<1>((block_index().x * warps) + warp_index());
    if (choice.count == 0) return;
    const int row = tokens == nullptr ? choice.first : tokens[*span.origin + choice.first];
    ChosenRow{input, row, span.column_scales(choice.expert)}.ready(
        block_index().y * warp_blocks, warp_blocks, target, choice.ready_row);
  }
};

}  // namespace shardlm::gpu
