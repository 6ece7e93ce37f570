// Launches the kernels on quantized matrices.
#include <bit>
#include <type_traits>

#include "device/cuda/formats/quantize.h"
#include "device/cuda/formats/quantized_product.h"
#include "device/cuda/launchers.h"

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

// Into the scratch memory, with room for a multiple of `batch_tokens`.
RoundedInput round_input(Workspace& workspace, const Linear& linear, int batch_tokens) {
  const StoredMatrix weights = StoredMatrix::of(linear.weights);
  const int64_t tokens = linear.input.rows;
  const int64_t tiles = round_up(tokens, batch_tokens) / InputTile::tokens;
  const RoundedInput rounded{
      reinterpret_cast<InputTile*>(workspace.scratch(weights.blocks * tiles * sizeof(InputTile))),
      static_cast<int>(tokens), static_cast<int>(tiles)};
  const int warps = std::min<int>(std::bit_ceil(static_cast<uint32_t>(weights.blocks)),
                                  RoundInputKernel::max_threads / warp_lanes);
  launch(workspace.stream(),
         {.x = tokens,
          .y = divide_up(weights.blocks, warps),
          .threads = warps * warp_lanes,
          .shared_bytes = Team::shared_bytes},
         RoundInputKernel{linear.input, linear.norm, weights, rounded});
  return rounded;
}

template <class Kernel>
Grid product_grid(const Linear& linear) {
  const MatrixShape& shape = linear.weights.shape;
  return {.x = divide_up(linear.input.rows, Kernel::tokens) *
               divide_up(shape.outputs, Kernel::outputs(shape.gated)),
          .threads = Kernel::max_threads,
          .shared_bytes = Kernel::shared_bytes};
}

template <class Kernel>
void enqueue_product(Workspace& workspace, const Linear& linear) {
  const RoundedInput input = round_input(workspace, linear, Kernel::tokens);
  launch(workspace.stream(), product_grid<Kernel>(linear),
         Kernel{{StoredMatrix::of(linear.weights), input, Epilogue::of(linear)}});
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
    using Few = QuantizedMatVecKernel<format()>;
    // Large tiles pay only if there are enough of them to fill the GPU.
    if (linear.input.rows > Few::tokens &&
        product_grid<Many>(linear).x >= workspace.stream().traits().multiprocessors) {
      enqueue_product<Many>(workspace, linear);
    } else {
      enqueue_product<Few>(workspace, linear);
    }
  });
}

}  // namespace shardlm::gpu
