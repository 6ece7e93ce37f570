// A quantized matrix times a rounded input, with a Linear's epilogue. Tensor cores give each
// block's dot products as exact integers, which are then scaled and added in f32.
#pragma once

#include "device/cuda/formats/rounded_input.h"
#include "device/cuda/matmul/matvec.h"

namespace shardlm::gpu {

// A lane's share of an InputTile.
struct TileShare {
  std::array<Chunk, block_groups> levels{};
  Pair<float> scales{};

  // The lanes of tokens past the tile's width repeat its last.
  static GPU_FUNCTION TileShare of(const InputTile& tile) {
    TileShare share{.scales = tile.scales(lane_index() % 4)};
    const int lane = std::min(lane_index(), (4 * tile.width) - 1);
    GPU_UNROLL
    for (int group = 0; group < block_groups; ++group) {
      share.levels[group] = tile.levels(group, lane);
    }
    return share;
  }

  // To the sums of a strip and a tile of tokens, which are spread over a warp.
  GPU_FUNCTION void add_product(Quad& sums, const Levels& weights) const {
    Dots dots{};
    GPU_UNROLL
    for (int index = 0; index < 2 * block_groups; ++index) {
      const Chunk& part = levels[index / 2];
      multiply_add(dots, weights.halves[index], part[index % 2 * 2], part[(index % 2 * 2) + 1]);
    }
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      sums[index] = fmaf(static_cast<float>(dots[index]),
                         weights.scales[index / 2] * scales[index % 2], sums[index]);
    }
  }
};

// For few tokens, as a Product of matvec.h. A piece is a block.
template <WeightFormat format, int tiles>
struct QuantizedProduct {
  using Input = RoundedInput;
  using Sums = std::array<Quad, tiles>;
  using Inputs = std::array<TileShare, tiles>;

  static constexpr int max_tokens = tiles * tile_tokens;
  static constexpr int piece_bytes = StoredBlock<format>::full_bytes;

  StoredMatrix weights;

  constexpr int pieces() const { return weights.blocks; }

  GPU_FUNCTION void request(int strip, int piece, std::byte* slot) const {
    const StoredBlock<format> block = weights.block<format>(strip, piece);
    if (block.groups == block_groups) {
      start_warp_copy<piece_bytes>(slot, block.data, piece_bytes);
      return;
    }
    // A short block is spread out like a whole one. The input has zeros for the groups it lacks.
    const StoredBlock<format> whole{slot, block_groups};
    const int start = block.group_offset(0);
    start_warp_copy<warp_lanes * sizeof(Chunk)>(slot, block.data, start);
    start_warp_copy<piece_bytes>(slot + whole.group_offset(0), block.data + start,
                                 block.bytes() - start);
  }

  static GPU_FUNCTION Inputs read(const Input& input, int piece, int first_token, int tokens) {
    Inputs inputs;
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = tile * tile_tokens;
      inputs[tile] = TileShare::of(input.tile(piece, first_token + (first < tokens ? first : 0)));
    }
    return inputs;
  }

  static GPU_FUNCTION void add(Sums& sums, std::byte* slot, int /*piece*/, const Inputs& inputs) {
    const Levels levels = Codes<format>({slot, block_groups}, lane_index()).decode();
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      inputs[tile].add_product(sums[tile], levels);
    }
  }

  static GPU_FUNCTION void write(const Sums& sums, float* target, int tokens) {
    write_tiles(sums, target, tokens);
  }
};

// For many tokens. A block of threads streams 64 of them through shared memory, past two sets of
// strips: of a gated matrix, one from each half. A warp decodes a strip of each set.
template <WeightFormat format>
struct QuantizedGemmKernel {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 2;
  static constexpr int tiles = 8;
  static constexpr int tokens = tiles * tile_tokens;
  static constexpr int buffer_bytes = tiles * InputTile::bytes(tile_tokens);
  static constexpr int set_rows = warps * strip_rows;
  // 4 past a multiple of 16 avoids bank conflicts.
  static constexpr int sums_stride = (2 * set_rows) + 4;
  // Two buffers of tiles, and at the end the sums.
  static constexpr int64_t shared_bytes =
      std::max<int64_t>(2 * buffer_bytes, sizeof(float) * tokens * sums_stride);

  static constexpr int outputs(bool gated) { return gated ? set_rows : 2 * set_rows; }

  StoredMatrix weights;
  RoundedInput input;  // with room for a multiple of `tokens`
  Epilogue epilogue;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    // Blocks of threads that read the same weights are adjacent, so that they meet in the L2 cache.
    const int batches = input.tiles / tiles;
    multiply(block_index().x % batches * tokens,
             block_index().x / batches * outputs(epilogue.gated));
  }

  // The work of one block of threads.
  GPU_FUNCTION void multiply(int first_token, int first_column) const {
    // A warp with no strip repeats the last.
    const int last = weights.strips - 1;
    const int strip = std::min((first_column / int{strip_rows}) + warp_index(), last);
    const int partner = epilogue.gated ? strip + weights.strips : std::min(strip + warps, last);

    Sums sums{};
    request(0, first_token);
    std::array codes{read(strip, 0), read(partner, 0)};
    GPU_NO_UNROLL
    for (int block = 0; block < weights.blocks; ++block) {
      const std::array levels{codes[0].decode(), codes[1].decode()};
      finish_copies();
      sync_block();
      if (block + 1 < weights.blocks) {
        request(block + 1, first_token);
        codes = {read(strip, block + 1), read(partner, block + 1)};
      }
      GPU_UNROLL
      for (int tile = 0; tile < tiles; ++tile) {
        const InputTile held{buffer(block) + (tile * InputTile::bytes(tile_tokens)), tile_tokens};
        const TileShare share = TileShare::of(held);
        share.add_product(sums[tile][0], levels[0]);
        share.add_product(sums[tile][1], levels[1]);
      }
    }
    finish(sums, first_token, first_column);
  }

 private:
  using Sums = std::array<std::array<Quad, 2>, tiles>;

  static GPU_FUNCTION std::byte* buffer(int block) {
    return static_cast<std::byte*>(shared_memory()) + (block % 2 * buffer_bytes);
  }

  GPU_FUNCTION Codes<format> read(int strip, int block) const {
    return {weights.block<format>(strip, block), lane_index()};
  }

  GPU_FUNCTION void request(int block, int first_token) const {
    constexpr int chunks = buffer_bytes / sizeof(Chunk);
    const auto* source = reinterpret_cast<const Chunk*>(input.tile(block, first_token).data);
    auto* target = reinterpret_cast<Chunk*>(buffer(block));
    GPU_UNROLL
    for (int first = 0; first < chunks; first += max_threads) {
      const int chunk = first + thread_index();
      if (chunk < chunks) start_copy(target + chunk, source + chunk, true);
    }
  }

  GPU_FUNCTION void write_output(int token, int column, float sum, float gated_sum) const {
    if (token >= epilogue.output.rows || column >= epilogue.output.columns) return;
    store(epilogue.output, token, column,
          epilogue.residual(token, column) + epilogue.apply(column, sum, gated_sum));
  }

  // By way of shared memory, so that adjacent threads write adjacent outputs.
  GPU_FUNCTION void finish(const Sums& sums, int first_token, int first_column) const {
    auto* by_token = static_cast<float*>(shared_memory());
    sync_block();
    GPU_UNROLL
    for (int index = 0; index < 8 * tiles; ++index) {
      const int tile = index / 8;
      const int set = index / 4 % 2;
      const int token = (tile * tile_tokens) + (lane_index() % 4 * 2) + (index % 2);
      const int row = (warp_index() * int{strip_rows}) + (lane_index() / 4) + (index / 2 % 2 * 8);
      by_token[(token * sums_stride) + (set * set_rows) + row] = sums[tile][set][index % 4];
    }
    sync_block();
    const int columns = outputs(epilogue.gated);
    const int column = thread_index() % columns;
    GPU_NO_UNROLL
    for (int token = thread_index() / columns; token < tokens; token += max_threads / columns) {
      const float* sum = by_token + (token * sums_stride) + column;
      write_output(first_token + token, first_column + column, sum[0],
                   epilogue.gated ? sum[set_rows] : 0.0F);
    }
  }
};

}  // namespace shardlm::gpu
