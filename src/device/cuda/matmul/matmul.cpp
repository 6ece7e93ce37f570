// Launches a Matmul. The GEMM library is fast only on aligned rows, so others go by way of copies.
#include "device/arena.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

constexpr int64_t row_alignment = 16;

// The tensor itself if the GEMM can take it as a `dtype`, and otherwise room for a copy.
Tensor aligned_place(Arena& arena, const Tensor& tensor, DType dtype) {
  if (tensor.empty()) return tensor;
  const int64_t stride = round_up(tensor.columns, row_alignment / size_of(dtype));
  const bool is_one_row = tensor.rows == 1;
  if (tensor.dtype == dtype && reinterpret_cast<uintptr_t>(tensor.data) % row_alignment == 0 &&
      (is_one_row || tensor.stride_bytes() % row_alignment == 0)) {
    return {tensor.data, dtype, tensor.rows, tensor.columns, is_one_row ? stride : tensor.stride};
  }
  return arena.take(dtype, tensor.rows, stride).slice_columns({0, tensor.columns});
}

// A bias goes into an f32 output beforehand, with any addend. At some sizes, the library rounds a
// bf16 sum twice when it adds one.
Matmul as_gemm(Arena& arena, Matmul matmul) {
  const bool has_bias = !matmul.bias.empty();
  const bool adds_to_output = has_bias || matmul.addend.data == matmul.output.data;
  const DType dtype = has_bias ? DType::f32 : matmul.output.dtype;
  for (Tensor* factor : {&matmul.left.tensor, &matmul.right.tensor}) {
    *factor = aligned_place(arena, *factor, factor->dtype);
  }
  matmul.output = aligned_place(arena, matmul.output, dtype);
  matmul.addend = adds_to_output ? matmul.output : aligned_place(arena, matmul.addend, dtype);
  matmul.bias = {};
  return matmul;
}

}  // namespace

void enqueue(Workspace& workspace, const Matmul& kernel) {
  if (kernel.output.empty()) return;
  Arena count(nullptr);
  as_gemm(count, kernel);
  Arena arena(workspace.scratch(count.used_bytes()));
  const Matmul gemm = as_gemm(arena, kernel);

  const auto copy = [&](const Tensor& source, const Tensor& target) {
    if (!source.empty() && source.data != target.data) {
      enqueue(workspace, Convert{source, false, target});
    }
  };
  copy(kernel.left.tensor, gemm.left.tensor);
  copy(kernel.right.tensor, gemm.right.tensor);
  copy(kernel.addend, gemm.addend);
  if (const Tensor& bias = kernel.bias; !bias.empty()) {
    const Tensor in_each_row{bias.data, bias.dtype, gemm.output.rows, bias.columns, 0};
    enqueue(workspace, Convert{in_each_row, !kernel.addend.empty(), gemm.output});
  }
  workspace.stream().multiply(gemm);
  copy(gemm.output, kernel.output);
}

}  // namespace shardlm::gpu
