// Readies a Linear's input: normalized, and in the form that its weights multiply.
//
// A form has `data`, a pointer to bytes, and `write(token, block, slice)`, which a whole warp
// calls.
#pragma once

#include "device/cuda/slices.h"
#include "device/cuda/team.h"
#include "device/ops/matmul.h"

namespace shardlm::gpu {

// The form for floats: aligned rows of the weights' type, padded with zeros.
template <class Element>
struct FloatInput {
  std::byte* data;
  int columns;
  int64_t stride;

  GPU_FUNCTION Element* row(int token) const {
    return reinterpret_cast<Element*>(data) + (token * stride);
  }

  GPU_FUNCTION void write(int token, int block, const Slice& values) const {
    const int first = slice_start(block);
    if (first >= columns) return;
    store(row(token) + first, Quad{{values[0], values[1], values[2], values[3]}});
    store(row(token) + first + 4, Quad{{values[4], values[5], values[6], values[7]}});
  }
};

// A block of threads holds a stretch of one token's row in its registers. A token's sums have one
// order, whichever kernel readies it.
struct RawInput {
  static constexpr int warps = 8;
  static constexpr int threads = warps * warp_lanes;
  static constexpr int held_slices = 2;
  static constexpr int stretch_blocks = warps * held_slices;

  Tensor input;
  Norm norm;
  const float* column_scales;
  int blocks;

  static RawInput of(const Tensor& input, const Norm& norm, const Matrix& weights) {
    return {input, norm, weights.column_scales,
            static_cast<int>(divide_up(input.columns, block_columns))};
  }

  constexpr int stretches() const { return (blocks + stretch_blocks - 1) / stretch_blocks; }

  // It waits for earlier kernels, and uses a Team's shared memory.
  template <class Form>
  GPU_FUNCTION void ready(int token, int stretch, const Form& target) const {
    const Held divisors = read(column_scales, stretch, 1);
    const Held weights = read(row_of<float>(norm.weight, 0), stretch, 1);
    wait_for_earlier_kernels();
    Held values = input.dtype == DType::f32 ? read(row_of<float>(input, token), stretch, 0)
                                            : read(row_of<Bf16>(input, token), stretch, 0);
    if (norm.kind != NormKind::none) normalize(values, weights, token, stretch);
    GPU_UNROLL
    for (int slice = 0; slice < held_slices; ++slice) {
      if (block_of(stretch, slice) >= blocks) break;
      if (column_scales != nullptr) {
        GPU_UNROLL
        for (int index = 0; index < slice_columns; ++index) {
          values[slice][index] = quick_quotient(values[slice][index], divisors[slice][index]);
        }
      }
      target.write(token, block_of(stretch, slice), values[slice]);
    }
  }

 private:
  using Held = std::array<Slice, held_slices>;

  static GPU_FUNCTION int block_of(int stretch, int slice) {
    return (stretch * stretch_blocks) + (slice * warps) + warp_index();
  }

  // A row that is null is not read.
  template <class Element>
  GPU_FUNCTION Held read(const Element* row, int stretch, float otherwise) const {
    Held values{};
    if (row == nullptr) return values;
    GPU_UNROLL
    for (int slice = 0; slice < held_slices; ++slice) {
      values[slice] =
          read_slice(row, slice_start(block_of(stretch, slice)), input.columns, otherwise);
    }
    return values;
  }

  GPU_FUNCTION void normalize(Held& values, const Held& weights, int token, int stretch) const {
    const float mean = norm.kind == NormKind::layer ? moment<false>(values, token, 0) : 0.0F;
    const float scale = inverse_root(moment<true>(values, token, mean) + norm.epsilon);
    const Held biases = read(row_of<float>(norm.bias, 0), stretch, 0);
    for_each_inside(stretch, [&](int slice, int index) {
      float& value = values[slice][index];
      value = ((value - mean) * scale * weights[slice][index]) + biases[slice][index];
    });
  }

  // The row's mean of (x - center), or of its square.
  template <bool squared>
  GPU_FUNCTION float moment(Held values, int token, float center) const {
    float sum = 0;
    GPU_NO_UNROLL
    for (int stretch = 0; stretch < stretches(); ++stretch) {
      if (stretches() > 1) values = read(row_of<float>(input, token), stretch, 0);
      for_each_inside(stretch, [&](int slice, int index) {
        const float offset = values[slice][index] - center;
        sum = squared ? fmaf(offset, offset, sum) : sum + offset;
      });
    }
    return Team{threads}.sum(sum, squared ? 1 : 0) / static_cast<float>(input.columns);
  }

  template <class Visit>
  GPU_FUNCTION void for_each_inside(int stretch, Visit visit) const {
    GPU_UNROLL
    for (int slice = 0; slice < held_slices; ++slice) {
      const int inside = static_cast<int>(input.columns) - slice_start(block_of(stretch, slice));
      GPU_UNROLL
      for (int index = 0; index < slice_columns; ++index) {
        if (index < inside) visit(slice, index);
      }
    }
  }
};

template <class Form>
struct ReadyInputKernel {
  static constexpr int max_threads = RawInput::threads;
  static constexpr int min_resident_blocks = 3;

  RawInput source;
  Form target;

  GPU_FUNCTION void operator()() const {
    let_next_kernel_start();
    source.ready(block_index().x, block_index().y, target);
  }
};

template <class Form>
void enqueue_ready_input(Stream& stream, const RawInput& source, const Form& target) {
  launch(stream, {source.input.rows, source.stretches(), 1, RawInput::threads, Team::shared_bytes},
         ReadyInputKernel<Form>{source, target});
}

}  // namespace shardlm::gpu
