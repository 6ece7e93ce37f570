// Launches a Linear: one kernel of ours for a few tokens, and a GEMM between two for more.
#include <bit>

#include "device/cuda/launchers.h"
#include "device/cuda/matmul/epilogue.h"
#include "device/cuda/matmul/input.h"
#include "device/cuda/matmul/matvec.h"

namespace shardlm::gpu {
namespace {

bool has_ready_input(const Linear& linear) {
  return linear.norm.kind == NormKind::none && linear.input.dtype == element_of(linear.weights) &&
         linear.input.columns == linear.weights.shape.padded_columns() &&
         is_aligned(linear.input, sizeof(Chunk));
}

int64_t ready_input_bytes(const Linear& linear) {
  const MatrixShape& shape = linear.weights.shape;
  return linear.input.rows * shape.padded_columns() * size_of(element_of(linear.weights));
}

Tensor make_input_ready(Stream& stream, const Linear& linear, std::byte* memory) {
  const MatrixShape& shape = linear.weights.shape;
  const Tensor ready =
      Tensor::dense(memory, element_of(linear.weights), linear.input.rows, shape.padded_columns());
  Grid grid{.x = ready.rows, .threads = warp_lanes, .shared_bytes = Team::shared_bytes};
  if (!HeldInput::fits(linear, HeldNormKernel<float>::max_threads)) {
    grid.threads = PlainNormKernel::max_threads;
    launch(stream, grid, PlainNormKernel{linear.input, linear.norm, ready});
    return ready;
  }
  while (!HeldInput::fits(linear, grid.threads)) {
    grid.threads *= 2;
  }
  if (ready.dtype == DType::f32) {
    launch(stream, grid, HeldNormKernel<float>{HeldInput::of(linear), ready});
  } else {
    launch(stream, grid, HeldNormKernel<Bf16>{HeldInput::of(linear), ready});
  }
  return ready;
}

void enqueue_matvec(Workspace& workspace, const Linear& linear) {
  Stream& stream = workspace.stream();
  const MatrixShape& shape = linear.weights.shape;
  const int64_t tokens = linear.input.rows;
  const int64_t halves = shape.gated ? 2 : 1;
  const int64_t strips = divide_up(shape.outputs, strip_rows);
  // Few blocks need more warps each to keep enough loads in flight.
  const int warps = (strips <= stream.traits().multiprocessors ? 2 : 1) * MatVec::min_warps;
  Grid grid{.x = strips,
            .threads = warps * warp_lanes,
            .shared_bytes = MatVec::input_offset(warps, tokens)};

  const Tensor weights = stored_rows(linear.weights);
  MatVec arguments{.weights = weights,
                   .source = HeldInput::of(linear),
                   .team_threads = 0,
                   .prefetch_bytes = static_cast<int>(
                       std::min<int64_t>(weights.row_bytes(), 256 * warps / halves)),
                   .epilogue = Epilogue::of(linear)};
  if (!has_ready_input(linear)) {
    const int64_t bytes = ready_input_bytes(linear);
    const int team_threads =
        grid.threads / static_cast<int>(std::bit_ceil(static_cast<uint32_t>(tokens)));
    if (team_threads >= warp_lanes && HeldInput::fits(linear, team_threads)) {
      arguments.team_threads = team_threads;
      grid.shared_bytes += bytes;
    } else {
      arguments.source = {.input = make_input_ready(stream, linear, workspace.scratch(bytes))};
    }
  }

  if (element_of(linear.weights) == DType::f32) {
    launch(stream, grid, MatVecKernel<F32Product<4>>{arguments});
  } else if (tokens <= Bf16Product<1>::max_tokens) {
    launch(stream, grid, MatVecKernel<Bf16Product<1>>{arguments});
  } else {
    launch(stream, grid, MatVecKernel<Bf16Product<2>>{arguments});
  }
}

// Whether the GEMM's own result is the output.
bool needs_no_epilogue(const Linear& linear) {
  return !linear.weights.shape.gated && linear.bias.empty() &&
         linear.activation == Activation::none && linear.output.dtype == DType::f32 &&
         is_aligned(linear.output, sizeof(Chunk));
}

void enqueue_gemm(Workspace& workspace, const Linear& linear) {
  Stream& stream = workspace.stream();
  const int64_t tokens = linear.input.rows;
  const Tensor weights = stored_rows(linear.weights);
  const bool is_ready = has_ready_input(linear);
  const bool is_direct = needs_no_epilogue(linear);
  const int64_t input_bytes = is_ready ? 0 : round_up(ready_input_bytes(linear), 256);
  const int64_t sums_bytes = is_direct ? 0 : tokens * weights.rows * size_of(DType::f32);
  std::byte* scratch = workspace.scratch(input_bytes + sums_bytes);

  const Tensor input = is_ready ? linear.input : make_input_ready(stream, linear, scratch);
  if (is_direct) {
    stream.multiply({.left = {input},
                     .right = {weights.slice_rows({0, linear.output.columns})},
                     .addend = linear.accumulate ? linear.output : Tensor{},
                     .output = linear.output});
    return;
  }
  const Tensor sums = Tensor::dense(scratch + input_bytes, DType::f32, tokens, weights.rows);
  stream.multiply({.left = {input}, .right = {weights}, .output = sums});
  launch(stream, Elementwise::grid(tokens, divide_up(linear.output.columns, 4)),
         EpilogueKernel{{}, sums, Epilogue::of(linear), holds_quads(linear.output)});
}

}  // namespace

void enqueue(Workspace& workspace, const Linear& kernel) {
  if (kernel.output.empty()) return;
  const MatrixShape& shape = kernel.weights.shape;
  if (is_quantized(shape.format)) return enqueue_quantized(workspace, kernel);
  const int64_t tokens = kernel.input.rows;
  const bool is_f32 = element_of(kernel.weights) == DType::f32;
  if (tokens <= (is_f32 ? F32Product<4>::max_tokens : Bf16Product<2>::max_tokens)) {
    enqueue_matvec(workspace, kernel);
    return;
  }
  const int64_t sums_bytes = tokens * shape.padded_rows() * size_of(DType::f32);
  const int64_t slabs = needs_no_epilogue(kernel) ? 1 : divide_up(sums_bytes, most_sums_bytes);
  const int64_t slab_tokens = divide_up(tokens, slabs);
  for (int64_t first = 0; first < tokens; first += slab_tokens) {
    const Range rows{first, std::min(first + slab_tokens, tokens)};
    Linear slab = kernel;
    slab.input = kernel.input.slice_rows(rows);
    slab.output = kernel.output.slice_rows(rows);
    enqueue_gemm(workspace, slab);
  }
}

}  // namespace shardlm::gpu
