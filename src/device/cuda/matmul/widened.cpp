#include "device/cuda/matmul/widened.h"

#include <algorithm>

#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

bool needs_widening(WeightFormat format) {
  return traits_of(format).element != activation_dtype(format);
}

// The slabs of a matrix are about equal, and need not be larger than fills the GPU with tiles.
Tensor slab_for(Workspace& workspace, const MatrixShape& shape, std::byte* memory) {
  constexpr int64_t tile_rows = 128;
  Tensor slab = Tensor::dense(memory, activation_dtype(shape.format), 0, shape.padded_columns());
  const int64_t most_tiles =
      std::clamp<int64_t>(most_widened_bytes / (tile_rows * slab.row_bytes()), 1,
                          workspace.stream().traits().multiprocessors);
  const int64_t tiles = divide_up(shape.padded_rows(), tile_rows);
  const int64_t slab_tiles = divide_up(tiles, divide_up(tiles, most_tiles));
  slab.rows = std::min(slab_tiles * tile_rows, shape.padded_rows());
  return slab;
}

}  // namespace

int64_t widened_bytes(Workspace& workspace, const MatrixShape& shape) {
  if (!needs_widening(shape.format)) return 0;
  const Tensor slab = slab_for(workspace, shape, nullptr);
  return slab.rows * slab.row_bytes();
}

void multiply_weights(Workspace& workspace, const Matrix& weights, Matmul matmul,
                      std::byte* memory) {
  const Tensor addend = matmul.addend;
  const Tensor output = matmul.output;
  if (!needs_widening(weights.shape.format)) {
    matmul.right = {stored_rows(weights).slice_rows({0, output.columns})};
    return workspace.stream().multiply(matmul);
  }
  const Tensor slab = slab_for(workspace, weights.shape, memory);
  for (int64_t first = 0; first < output.columns; first += slab.rows) {
    const Range rows{first, std::min(first + slab.rows, output.columns)};
    matmul.right = {slab.slice_rows({0, rows.size()})};
    if (is_coded(weights.shape.format)) {
      enqueue_decoding(workspace, weights, first, matmul.right.tensor);
    } else {
      enqueue_conversion(workspace, stored_rows(weights).slice_rows(rows), matmul.right.tensor);
    }
    if (!addend.empty()) matmul.addend = addend.slice_columns(rows);
    matmul.output = output.slice_columns(rows);
    workspace.stream().multiply(matmul);
  }
}

}  // namespace shardlm::gpu
