// Deals a Linear of few tokens to the blocks and warps of matvec.h, and their shared memory.
#pragma once

#include "device/cuda/matmul/matvec.h"
#include "device/cuda/workspace.h"

namespace shardlm::gpu {

// How many pieces each warp goes through, if the end of a round counts as one.
inline int64_t turns_of(const MatVec& plan, int64_t pieces) {
  const int64_t rounds = divide_up(divide_up(plan.strips, plan.blocks), plan.round_strips());
  return rounds * (divide_up(pieces, plan.strip_warps) + 1);
}

// Of equal choices the fewest, as the warps of different strips then share their reads of the
// input.
inline int best_strip_warps(MatVec plan, int64_t pieces) {
  MatVec best = plan;
  best.strip_warps = 1;
  for (plan.strip_warps = 2; plan.round_strips() > 0; plan.strip_warps *= 2) {
    if (turns_of(plan, pieces) < turns_of(best, pieces)) best = plan;
  }
  return best.strip_warps;
}

// They take all the room of every multiprocessor. With half, the next kernel's blocks would start
// early, but often two on one multiprocessor and none on another. Decoding makes a round cost more
// than its bytes, so quantized strips are dealt evenly.
inline int count_blocks(int strips, const GpuTraits& gpu, bool decodes) {
  const int most = std::min(strips, MatVec::min_resident_blocks * gpu.multiprocessors);
  return decodes ? static_cast<int>(divide_up(strips, divide_up(strips, most))) : most;
}

// If `input` has no data, it is made from the Linear's, and takes `input_bytes`.
template <class Product>
void enqueue_matvec(Workspace& workspace, const Linear& linear, const Product& product,
                    typename Product::Input input, int64_t input_bytes) {
  // More would take too much from the rings.
  constexpr int64_t most_copied_bytes = 17 * 1024;
  Stream& stream = workspace.stream();
  const GpuTraits gpu = stream.traits();
  const int64_t tokens = linear.input.rows;
  const auto strips = static_cast<int>(divide_up(linear.weights.shape.outputs, strip_rows));
  MatVec plan{.source = RawInput::of(linear.input, linear.norm, linear.weights),
              .epilogue = Epilogue::of(linear),
              .strips = strips,
              .blocks = count_blocks(strips, gpu, is_quantized(linear.weights.shape.format)),
              .input_place = InputPlace::global};
  plan.strip_warps = best_strip_warps(plan, product.pieces());

  if (input.data == nullptr && plan.source.is_small()) {
    plan.input_place = InputPlace::made;
  } else if (input.data == nullptr) {
    input.data = workspace.scratch(input_bytes);
    enqueue_ready_input(stream, plan.source, input);
    if (input_bytes <= most_copied_bytes) plan.input_place = InputPlace::copied;
  }

  const int64_t sums = MatVec::warps * std::min<int64_t>(tokens, Product::max_tokens) * strip_rows;
  plan.input_offset = static_cast<int>(Team::shared_bytes + (sums * sizeof(float)));
  plan.rings_offset = plan.input_offset;
  if (plan.input_place != InputPlace::global) plan.rings_offset += static_cast<int>(input_bytes);
  // Deeper rings of quantized pieces measure slower.
  const int64_t most_depth = is_quantized(linear.weights.shape.format) ? 2 : most_copy_groups;
  constexpr int64_t turn_bytes = MatVec::warps * Product::piece_bytes;
  plan.ring_depth =
      static_cast<int>(std::min({(gpu.overlapped_shared_bytes - plan.rings_offset) / turn_bytes,
                                 turns_of(plan, product.pieces()), most_depth}));
  launch(stream,
         {.x = plan.blocks,
          .y = divide_up(tokens, Product::max_tokens),
          .threads = MatVec::max_threads,
          .shared_bytes = plan.rings_offset + (plan.ring_depth * turn_bytes)},
         MatVecKernel<Product>{plan, product, input});
}

}  // namespace shardlm::gpu
