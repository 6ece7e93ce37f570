// Launches a Linear: one kernel of ours for a few tokens, and a GEMM between two for more.
#include "device/cuda/launchers.h"
#include "device/cuda/matmul/epilogue.h"
#include "device/cuda/matmul/float_products.h"
#include "device/cuda/matmul/matvec_launch.h"
#include "device/cuda/matmul/widened.h"
#include "device/cuda/packs.h"

namespace shardlm::gpu {
namespace {

DType ready_dtype(const Linear& linear) {
  return activation_dtype(linear.weights.shape.format);
}

bool has_ready_input(const Linear& linear) {
  return linear.norm.kind == NormKind::none && linear.input.dtype == ready_dtype(linear) &&
         linear.input.columns == linear.weights.shape.padded_columns() &&
         is_aligned(linear.input, sizeof(Chunk));
}

int64_t ready_input_bytes(const Linear& linear) {
  const MatrixShape& shape = linear.weights.shape;
  return linear.input.rows * shape.padded_columns() * size_of(ready_dtype(linear));
}

template <class Element>
FloatInput<Element> form_of(const Tensor& rows) {
  return {rows.data, static_cast<int>(rows.columns), rows.stride};
}

Tensor ready_input_at(std::byte* memory, const Linear& linear) {
  return Tensor::dense(memory, ready_dtype(linear), linear.input.rows,
                       linear.weights.shape.padded_columns());
}

Tensor make_input_ready(Stream& stream, const Linear& linear, std::byte* memory) {
  const Tensor ready = ready_input_at(memory, linear);
  with_element(ready.dtype, [&]<class Element>(Element) {
    enqueue_ready_input(stream, RawInput::of(linear.input, linear.norm, linear.weights),
                        form_of<Element>(ready));
  });
  return ready;
}

template <class Product>
void enqueue_float_matvec(Workspace& workspace, const Linear& linear) {
  const Tensor input = has_ready_input(linear) ? linear.input : ready_input_at(nullptr, linear);
  enqueue_matvec(workspace, linear, Product{{stored_rows(linear.weights)}},
                 form_of<typename Product::Element>(input), ready_input_bytes(linear));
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
  const MatrixShape& shape = linear.weights.shape;
  const int64_t rows = shape.padded_rows();
  const bool is_ready = has_ready_input(linear);
  const bool is_direct = needs_no_epilogue(linear);
  const int64_t input_bytes = is_ready ? 0 : round_up(ready_input_bytes(linear), 256);
  const int64_t sums_bytes = is_direct ? 0 : round_up(tokens * rows * size_of(DType::f32), 256);
  std::byte* scratch =
      workspace.scratch(input_bytes + sums_bytes + widened_bytes(workspace, shape));
  std::byte* widened = scratch + input_bytes + sums_bytes;

  const Tensor input = is_ready ? linear.input : make_input_ready(stream, linear, scratch);
  if (is_direct) {
    const Tensor addend = linear.accumulate ? linear.output : Tensor{};
    multiply_weights(workspace, linear.weights,
                     {.left = {input}, .addend = addend, .output = linear.output}, widened);
    return;
  }
  const Tensor sums = Tensor::dense(scratch + input_bytes, DType::f32, tokens, rows);
  multiply_weights(workspace, linear.weights, {.left = {input}, .output = sums}, widened);
  launch(stream, Elementwise::grid(tokens, divide_up(linear.output.columns, 4)),
         EpilogueKernel{{}, sums, Epilogue::of(linear), holds_quads(linear.output)});
}

}  // namespace

void enqueue(Workspace& workspace, const Linear& kernel) {
  if (kernel.output.empty()) return;
  const MatrixShape& shape = kernel.weights.shape;
  const int64_t tokens = kernel.input.rows;
  if (is_coded(shape.format)) {
    if (tokens <= most_coded_tokens) return enqueue_coded(workspace, kernel);
  } else if (is_quantized(shape.format)) {
    return enqueue_quantized(workspace, kernel);
  } else if (shape.format == WeightFormat::f16) {
    if (tokens <= F16Product::max_tokens)
      return enqueue_float_matvec<F16Product>(workspace, kernel);
  } else if (shape.format == WeightFormat::f32) {
    if (tokens <= F32Product::max_tokens)
      return enqueue_float_matvec<F32Product>(workspace, kernel);
  } else if (tokens <= Bf16Product<1>::max_tokens) {
    return enqueue_float_matvec<Bf16Product<1>>(workspace, kernel);
  } else if (tokens <= Bf16Product<2>::max_tokens) {
    return enqueue_float_matvec<Bf16Product<2>>(workspace, kernel);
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
