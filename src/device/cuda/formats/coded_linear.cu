// Launches a Linear of few tokens on one of GGUF's quantized types.
#include "device/cuda/formats/coded_product.h"
#include "device/cuda/launchers.h"
#include "device/cuda/matmul/matvec_launch.h"

namespace shardlm::gpu {
namespace {

// The other types take 16 tokens as two batches, which gives the same bits with less code.
constexpr bool is_common(WeightFormat format) {
  using enum WeightFormat;
  return format == q4_k || format == q5_k || format == q6_k || format == q8_0 || format == q4_0;
}

template <class Product>
void enqueue_coded_product(Workspace& workspace, const Linear& linear) {
  const Product product{CodedStrips::of(linear.weights)};
  const auto input = GroupedInput::of(linear.weights.shape, linear.input.rows);
  enqueue_matvec(workspace, linear, product, input, input.bytes(product.pieces()));
}

}  // namespace

void enqueue_coded(Workspace& workspace, const Linear& linear) {
  with_coded_format(linear.weights.shape.format, [&](auto format) {
    using Fewest = CodedProduct<format(), 1>;
    using Few = CodedProduct<format(), is_common(format()) ? 2 : 1>;
    if (linear.input.rows <= Fewest::max_tokens) {
      enqueue_coded_product<Fewest>(workspace, linear);
    } else {
      enqueue_coded_product<Few>(workspace, linear);
    }
  });
}

}  // namespace shardlm::gpu
