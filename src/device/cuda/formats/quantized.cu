// Launches the kernels on quantized matrices.
#include <type_traits>

#include "device/cuda/formats/quantize.h"
#include "device/cuda/formats/quantized_product.h"
#include "device/cuda/launchers.h"
#include "device/cuda/matmul/matvec_launch.h"

namespace shardlm::gpu {
namespace {

// Calls `visit` with the matrix's format as a constant.
template <size_t index = 0, class Visit>
void with_format_of(const Matrix& matrix, const Visit& visit) {
  if constexpr (index < gpu_formats.size()) {
    constexpr WeightFormat format = gpu_formats[index];
    if constexpr (is_quantized(format)) {
      if (matrix.shape.format == format) visit(std::integral_constant<WeightFormat, format>{});
    }
    with_format_of<index + 1>(matrix, visit);
  }
}

template <class Kernel>
Grid gemm_grid(const Linear& linear) {
  const MatrixShape& shape = linear.weights.shape;
  return {.x = divide_up(linear.input.rows, Kernel::tokens) *
               divide_up(shape.outputs, Kernel::outputs(shape.gated)),
          .threads = Kernel::max_threads,
          .shared_bytes = Kernel::shared_bytes};
}

template <class Kernel>
void enqueue_quantized_gemm(Workspace& workspace, const Linear& linear) {
  const Matrix& weights = linear.weights;
  auto input = RoundedInput::of(weights.shape, round_up(linear.input.rows, Kernel::tokens));
  input.data = workspace.scratch(input.bytes());
  enqueue_ready_input(workspace.stream(), RawInput::of(linear.input, linear.norm, weights), input);
  launch(workspace.stream(), gemm_grid<Kernel>(linear),
         Kernel{StoredMatrix::of(weights), input, Epilogue::of(linear)});
}

template <class Product>
void enqueue_quantized_matvec(Workspace& workspace, const Linear& linear) {
  const auto input = RoundedInput::of(linear.weights.shape, linear.input.rows);
  enqueue_matvec(workspace, linear, Product{StoredMatrix::of(linear.weights)}, input,
                 input.bytes());
}

}  // namespace

void enqueue_quantization(Workspace& workspace, const Tensor& rows, const Matrix& target,
                          int64_t first_row) {
  with_format_of(target, [&](auto format) {
    const QuantizeKernel<format()> kernel{{{}, StoredMatrix::of(target)}, rows, first_row};
    launch(workspace.stream(), kernel.grid(rows.rows), kernel);
  });
}

void enqueue_quantized(Workspace& workspace, const Embed& embed) {
  with_format_of(embed.table, [&](auto format) {
    const QuantizedEmbedKernel<format()> kernel{{{}, StoredMatrix::of(embed.table)}, embed};
    launch(workspace.stream(), kernel.grid(embed.output.rows), kernel);
  });
}

void enqueue_quantized(Workspace& workspace, const Linear& linear) {
  with_format_of(linear.weights, [&](auto format) {
    using Many = QuantizedGemmKernel<format()>;
    using Few = QuantizedProduct<format(), 2>;
    using Fewest = QuantizedProduct<format(), 1>;
    const int64_t tokens = linear.input.rows;
    // Large tiles pay only if there are enough of them to fill the GPU.
    if (tokens > Few::max_tokens &&
        gemm_grid<Many>(linear).x >= workspace.stream().traits().multiprocessors) {
      enqueue_quantized_gemm<Many>(workspace, linear);
    } else if (tokens > Fewest::max_tokens) {
      enqueue_quantized_matvec<Few>(workspace, linear);
    } else {
      enqueue_quantized_matvec<Fewest>(workspace, linear);
    }
  });
}

}  // namespace shardlm::gpu
