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

Matmul aligned_places(Arena& arena, Matmul matmul) {
  const bool adds_in_place = matmul.addend.data == matmul.output.data;
  for (Tensor* tensor : {&matmul.left.tensor, &matmul.right.tensor, &matmul.output}) {
    *tensor = aligned_place(arena, *tensor, tensor->dtype);
  }
  const DType dtype = matmul.output.dtype;
  matmul.bias = aligned_place(arena, matmul.bias, dtype);
  matmul.addend = adds_in_place ? matmul.output : aligned_place(arena, matmul.addend, dtype);
  return matmul;
}

}  // namespace

void enqueue(Workspace& workspace, const Matmul& kernel) {
  if (kernel.output.empty()) return;
  Arena count(nullptr);
  aligned_places(count, kernel);
  Arena arena(workspace.scratch(count.used_bytes()));
  const Matmul aligned = aligned_places(arena, kernel);

  const auto copy = [&](const Tensor& source, const Tensor& target) {
    if (source.data != target.data) enqueue(workspace, Convert{source, false, target});
  };
  copy(kernel.left.tensor, aligned.left.tensor);
  copy(kernel.right.tensor, aligned.right.tensor);
  copy(kernel.bias, aligned.bias);
  copy(kernel.addend, aligned.addend);
  workspace.stream().multiply(aligned);
  copy(aligned.output, kernel.output);
}

}  // namespace shardlm::gpu
