// The form of input that GGUF's quantized types multiply: InputRounding::plain_groups.
#pragma once

#include "device/cuda/formats/mixing.h"
#include "device/storage.h"

namespace shardlm::gpu {

// Each block has its levels in four lines, and then each token's scale for each 32 columns. A line
// has 64 columns of every token, with a chunk for each quad: a word of each span.
struct GroupedInput {
  static constexpr int lines = 4;
  static constexpr int token_scales = 8;
  static constexpr int token_bytes = block_columns + (token_scales * sizeof(float));

  std::byte* data;
  int tokens;
  // Then all the scales of a token's block are equal.
  bool scales_whole_blocks;

  // With no memory yet.
  static GroupedInput of(const MatrixShape& shape, int64_t tokens) {
    return {nullptr, static_cast<int>(tokens),
            traits_of(shape.format).padding_columns == block_columns};
  }

  int64_t bytes(int64_t blocks) const { return blocks * tokens * token_bytes; }

  GPU_FUNCTION Chunk& levels(int block, int line, int token, int quad) const {
    return reinterpret_cast<Chunk*>(start_of(block))[(((line * tokens) + token) * 4) + quad];
  }

  GPU_FUNCTION float& scale(int block, int token, int index) const {
    std::byte* scales = start_of(block) + (tokens * int{block_columns});
    return reinterpret_cast<float*>(scales)[(token * token_scales) + index];
  }

  GPU_FUNCTION void write(int token, int block, const Slice& values) const {
    const float step = largest_magnitude(values) / top;
    const SliceBytes words = round_to_steps(values, step);
    const int span = lane_index() / 2;
    GPU_UNROLL
    for (int word = 0; word < 2; ++word) {
      levels(block, span / 4, token, (lane_index() % 2 * 2) + word)[span % 4] = words[word];
    }
    if (lane_index() % 4 == 0) scale(block, token, lane_index() / 4) = step;
  }

 private:
  static constexpr int top = 127;

  GPU_FUNCTION std::byte* start_of(int block) const {
    return data + (int64_t{block} * tokens * token_bytes);
  }

  // Of the values that share a scale. They are compared as bits, so that NaN wins.
  GPU_FUNCTION float largest_magnitude(const Slice& values) const {
    uint32_t largest = 0;
    GPU_UNROLL
    for (const float value : values) {
      largest = std::max(largest, bits_of(value) & 0x7FFFFFFFU);
    }
    if (scales_whole_blocks) return float_from_bits(warp_max_bits(largest));
    GPU_UNROLL
    for (int lane_mask = 1; lane_mask < 4; lane_mask *= 2) {
      largest = std::max(largest, bits_of(shuffle_xor(float_from_bits(largest), lane_mask)));
    }
    return float_from_bits(largest);
  }
};

}  // namespace shardlm::gpu
