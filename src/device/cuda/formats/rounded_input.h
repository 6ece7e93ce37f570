// The form of input that quantized matrices multiply: mixed, and rounded to 8 bits.
#pragma once

#include "device/cuda/formats/codes.h"
#include "device/cuda/formats/mixing.h"

namespace shardlm::gpu {

constexpr int tile_tokens = 8;

// One block of `width` tokens: each group's levels by token and part, and then the scales. Tokens
// past the last hold anything.
struct InputTile {
  std::byte* data;
  int width;

  static constexpr int bytes(int width) {
    return (width * int{block_columns}) + (tile_tokens * int{sizeof(float)});
  }

  GPU_FUNCTION Chunk& levels(int group, int lane) const {
    return reinterpret_cast<Chunk*>(data)[(group * 4 * width) + lane];
  }

  GPU_FUNCTION Pair<float>& scales(int pair) const {
    return reinterpret_cast<Pair<float>*>(data + (width * int{block_columns}))[pair];
  }
};

struct RoundedInput {
  std::byte* data;
  MatrixShape shape;  // of the weights
  int width;
  int tiles;  // of each block

  // With room for `tokens`, and no memory yet. Fewer than a tile's take no more than they need.
  static RoundedInput of(const MatrixShape& shape, int64_t tokens) {
    return {nullptr, shape, static_cast<int>(std::min<int64_t>(tokens, tile_tokens)),
            static_cast<int>(divide_up(tokens, tile_tokens))};
  }

  int64_t bytes() const { return block_count(shape) * tiles * InputTile::bytes(width); }

  GPU_FUNCTION InputTile tile(int block, int token) const {
    const int index = (block * tiles) + (token / tile_tokens);
    return {data + (int64_t{index} * InputTile::bytes(width)), width};
  }

  GPU_FUNCTION void write(int token, int block, Slice values) const {
    const auto order = static_cast<int>(mixing_order(columns_in_block(shape, block)));
    const float step = mix(values, order) * (1.0F / top);
    const SliceBytes levels = round_to_steps(values, step);
    const SlicePlace own;
    const int in_tile = token % tile_tokens;
    const InputTile target = tile(block, token);
    reinterpret_cast<Pair<uint32_t>*>(
        &target.levels(own.group, (4 * in_tile) + own.part))[own.half] = {{levels[0], levels[1]}};
    if (lane_index() == 0) {
      target.scales(in_tile / 2)[in_tile % 2] = quick_quotient(step, static_cast<float>(order));
    }
  }

 private:
  static constexpr int top = traits_of(WeightFormat::q8).highest_code;
};

}  // namespace shardlm::gpu
