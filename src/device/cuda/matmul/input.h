// Readies a Linear's input: normalized, and in the form that its weights multiply.
//
// A form has `data`, a pointer to bytes, and `write(token, block, slice)`, which a whole warp
// calls.
#pragma once

#include "device/cuda/packs.h"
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

// What is known of a RawInput. Each gives the same bits, with less code than the one before.
enum class InputKind { any, packed, small };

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
  float inverse_columns;

  static RawInput of(const Tensor& input, const Norm& norm, const Matrix& weights) {
    return {input, norm, weights.column_scales,
            static_cast<int>(divide_up(input.columns, block_columns)),
            1.0F / static_cast<float>(input.columns)};
  }

  constexpr int stretches() const { return (blocks + stretch_blocks - 1) / stretch_blocks; }

  // Whether every slice is aligned, and wholly inside its row or outside it.
  bool is_packed() const {
    return input.columns % slice_columns == 0 &&
           reinterpret_cast<uintptr_t>(column_scales) % sizeof(Chunk) == 0 &&
           hold_packs(slice_columns / (input.dtype == DType::f32 ? 2 : 1), {input}) &&
           hold_packs(4, {norm.weight, norm.bias});
  }

  // Whether a product may ready it in each of its blocks, with little code and delay.
  bool is_small() const { return input.rows == 1 && stretches() == 1 && is_packed(); }

  // It waits for earlier kernels, and uses a Team's shared memory.
  template <InputKind kind, class Form>
  GPU_FUNCTION void ready(int token, int stretch, const Form& target) const {
    const Held divisors = read<kind>(column_scales, stretch, 1);
    const Held weights = read<kind>(row_of<float>(norm.weight, 0), stretch, 1);
    wait_for_earlier_kernels();
    Held values = input.dtype == DType::f32 ? read<kind>(row_of<float>(input, token), stretch, 0)
                                            : read<kind>(row_of<Bf16>(input, token), stretch, 0);
    if (norm.kind != NormKind::none) normalize<kind>(values, weights, token, stretch);
    if (column_scales != nullptr) {
      for_each_inside<kind>(stretch, [&](int slice, int index) {
        values[slice][index] = quick_quotient(values[slice][index], divisors[slice][index]);
      });
    }
    GPU_UNROLL
    for (int slice = 0; slice < held_slices; ++slice) {
      const int block = block_of(stretch, slice);
      if (block < blocks) target.write(token, block, values[slice]);
    }
  }

 private:
  using Held = std::array<Slice, held_slices>;

  static GPU_FUNCTION int block_of(int stretch, int slice) {
    return (stretch * stretch_blocks) + (slice * warps) + warp_index();
  }

  // A row that is null is not read.
  template <InputKind kind, class Element>
  GPU_FUNCTION Held read(const Element* row, int stretch, float otherwise) const {
    const auto columns = static_cast<int>(input.columns);
    Held values{};
    if (row == nullptr) return values;
    GPU_UNROLL
    for (int slice = 0; slice < held_slices; ++slice) {
      const int first = slice_start(block_of(stretch, slice));
      if constexpr (kind == InputKind::any) {
        values[slice] = read_slice(row, first, columns, otherwise);
      } else if (first < columns) {
        values[slice] = load_slice(row + first);
      }
    }
    return values;
  }

  template <InputKind kind>
  GPU_FUNCTION void normalize(Held& values, const Held& weights, int token, int stretch) const {
    const float mean = norm.kind == NormKind::layer ? moment<kind, false>(values, token, 0) : 0.0F;
    const float scale = inverse_root(moment<kind, true>(values, token, mean) + norm.epsilon);
    const Held biases = read<kind>(row_of<float>(norm.bias, 0), stretch, 0);
    for_each_inside<kind>(stretch, [&](int slice, int index) {
      float& value = values[slice][index];
      value = fmaf((value - mean) * scale, weights[slice][index], biases[slice][index]);
    });
  }

  // The row's mean of (x - center), or of its square.
  template <InputKind kind, bool squared>
  GPU_FUNCTION float moment(Held values, int token, float center) const {
    const int count = kind == InputKind::small ? 1 : stretches();
    float sum = 0;
    GPU_NO_UNROLL
    for (int stretch = 0; stretch < count; ++stretch) {
      if (count > 1) values = read<kind>(row_of<float>(input, token), stretch, 0);
      for_each_inside<kind>(stretch, [&](int slice, int index) {
        const float offset = values[slice][index] - center;
        sum = squared ? fmaf(offset, offset, sum) : sum + offset;
      });
    }
    return product_of(Team{threads}.sum(sum, squared ? 1 : 0), inverse_columns);
  }

  template <InputKind kind, class Visit>
  GPU_FUNCTION void for_each_inside(int stretch, Visit visit) const {
    GPU_UNROLL
    for (int slice = 0; slice < held_slices; ++slice) {
      const int inside = static_cast<int>(input.columns) - slice_start(block_of(stretch, slice));
      GPU_UNROLL
      for (int index = 0; index < slice_columns; ++index) {
        if ((kind == InputKind::any ? index : 0) < inside) visit(slice, index);
      }
    }
  }
};

template <InputKind kind, class Form>
struct ReadyInputKernel {
  static constexpr int max_threads = RawInput::threads;
  static constexpr int min_resident_blocks = 3;

  RawInput source;
  Form target;

  GPU_FUNCTION void operator()() const {
    let_next_kernel_start();
    source.ready<kind>(block_index().x, block_index().y, target);
  }
};

template <class Form>
void enqueue_ready_input(Stream& stream, const RawInput& source, const Form& target) {
  const Grid grid{source.input.rows, source.stretches(), 1, RawInput::threads, Team::shared_bytes};
  if (source.is_packed()) {
    launch(stream, grid, ReadyInputKernel<InputKind::packed, Form>{source, target});
  } else {
    launch(stream, grid, ReadyInputKernel<InputKind::any, Form>{source, target});
  }
}

}  // namespace shardlm::gpu
