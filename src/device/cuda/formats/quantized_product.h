// A quantized matrix times a rounded input, with a Linear's epilogue. Tensor cores give each
// block's dot products as exact integers, which are then scaled and added in f32.
#pragma once

#include "device/cuda/formats/codes.h"
#include "device/cuda/matmul/epilogue.h"

namespace shardlm::gpu {

// A lane's share of an InputTile.
struct TileShare {
  std::array<Chunk, block_groups> levels{};
  Pair<float> scales{};

  // It loads only the levels of the tile's first `tokens`.
  GPU_FUNCTION TileShare(const InputTile& tile, int tokens)
      : scales(tile.scales[lane_index() % 4]) {
    GPU_UNROLL
    for (int group = 0; group < block_groups; ++group) {
      if (lane_index() < 4 * tokens) levels[group] = tile.levels[group][lane_index()];
    }
  }
};

// The sums of a strip and a tile of tokens, spread over a warp.
struct TileSums {
  Quad sums{};

  GPU_FUNCTION void add(const Levels& weights, const TileShare& input) {
    Dots dots{};
    GPU_UNROLL
    for (int index = 0; index < 2 * block_groups; ++index) {
      const Chunk& part = input.levels[index / 2];
      multiply_add(dots, weights.halves[index], part[index % 2 * 2], part[(index % 2 * 2) + 1]);
    }
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      sums[index] +=
          static_cast<float>(dots[index]) * (weights.scales[index / 2] * input.scales[index % 2]);
    }
  }

  // `target` has a row for each token. A stride of 4 past a multiple of 16 avoids bank conflicts.
  GPU_FUNCTION void write(float* target, int stride) const {
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      const int token = (lane_index() % 4 * 2) + (index % 2);
      target[(token * stride) + (lane_index() / 4) + (index / 2 * 8)] = sums[index];
    }
  }
};

struct QuantizedProduct {
  StoredMatrix weights;
  RoundedInput input;
  Epilogue epilogue;

  struct Place {
    int first_token;
    int strips_index;
  };

  // Blocks of threads that read the same weights are adjacent, so that they meet in the L2 cache.
  GPU_FUNCTION Place place(int block_tokens) const {
    const int batches = (input.tokens + block_tokens - 1) / block_tokens;
    return {block_index().x % batches * block_tokens, block_index().x / batches};
  }

  GPU_FUNCTION void write_output(int token, int column, float sum, float gated_sum) const {
    if (token >= input.tokens || column >= epilogue.output.columns) return;
    store(epilogue.output, token, column,
          epilogue.residual(token, column) + epilogue.apply(column, sum, gated_sum));
  }
};

// For few tokens, where the weights' bytes are what costs. A block of threads takes one strip; of a
// gated matrix, its odd warps take the strip of the second half. A strip's warps take its blocks in
// turn.
template <WeightFormat format>
struct QuantizedMatVecKernel : QuantizedProduct {
  static constexpr int warps = 8;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 3;
  static constexpr int tiles = 2;
  static constexpr int tokens = tiles * InputTile::tokens;
  static constexpr int sums_stride = strip_rows + 4;
  static constexpr int warp_sums = tokens * sums_stride;
  static constexpr int64_t shared_bytes = warps * warp_sums * sizeof(float);

  static constexpr int outputs(bool /*gated*/) { return strip_rows; }

  GPU_FUNCTION void operator()() const {
    const auto [first_token, first_strip] = place(tokens);
    const int halves = epilogue.gated ? 2 : 1;
    const int strip = first_strip + (warp_index() % halves * weights.strips);
    const int first_block = warp_index() / halves;
    const int turn = warps / halves;
    fetch_ahead(strip, first_block);
    fetch_ahead(strip, first_block + turn);
    wait_for_earlier_kernels();
    let_next_kernel_start();

    std::array<TileSums, tiles> sums{};
    GPU_NO_UNROLL
    for (int block = first_block; block < weights.blocks; block += turn) {
      const Codes<format> codes(weights.block<format>(strip, block), lane_index());
      const InputTile* tile = input.tile(block, first_token);
      const int left = input.tokens - first_token;
      const TileShare share(tile[0], left);
      fetch_ahead(strip, block + (2 * turn));
      const Levels levels = codes.decode();
      sums[0].add(levels, share);
      if (left > InputTile::tokens) {
        sums[1].add(levels, TileShare(tile[1], left - InputTile::tokens));
      }
    }
    finish(sums, first_token, first_strip * int{strip_rows});
  }

 private:
  GPU_FUNCTION void fetch_ahead(int strip, int block) const {
    if (lane_index() != 0 || block >= weights.blocks) return;
    const StoredBlock<format> stored = weights.block<format>(strip, block);
    prefetch(stored.data, stored.bytes());
  }

  // Adds the warps' sums in a fixed order, with a thread for each output.
  GPU_FUNCTION void finish(const std::array<TileSums, tiles>& sums, int first_token,
                           int first_column) const {
    auto* by_warp = static_cast<float*>(shared_memory());
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const int offset = (warp_index() * warp_sums) + (tile * InputTile::tokens * sums_stride);
      sums[tile].write(by_warp + offset, sums_stride);
    }
    sync_block();
    const int token = thread_index() / int{strip_rows};
    const int row = thread_index() % int{strip_rows};
    // Of the even warps, and of the odd.
    std::array<float, 2> totals{};
    GPU_UNROLL
    for (int warp = 0; warp < warps; ++warp) {
      totals[warp % 2] += by_warp[(warp * warp_sums) + (token * sums_stride) + row];
    }
    write_output(first_token + token, first_column + row,
                 epilogue.gated ? totals[0] : totals[0] + totals[1], totals[1]);
  }
};

// For many tokens. A block of threads streams 64 of them through shared memory, past two sets of
// strips: of a gated matrix, one from each half. A warp decodes a strip of each set.
template <WeightFormat format>
struct QuantizedGemmKernel : QuantizedProduct {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 2;
  static constexpr int tiles = 8;
  static constexpr int tokens = tiles * InputTile::tokens;
  static constexpr int set_rows = warps * strip_rows;
  static constexpr int sums_stride = (2 * set_rows) + 4;
  // Two buffers of tiles, and at the end the sums.
  static constexpr int64_t shared_bytes =
      std::max(sizeof(InputTile) * 2 * tiles, sizeof(float) * tokens * sums_stride);

  static constexpr int outputs(bool gated) { return gated ? set_rows : 2 * set_rows; }

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [first_token, strips_index] = place(tokens);
    const int first_column = strips_index * outputs(epilogue.gated);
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
        const TileShare share(buffer(block)[tile], InputTile::tokens);
        sums[tile][0].add(levels[0], share);
        sums[tile][1].add(levels[1], share);
      }
    }
    finish(sums, first_token, first_column);
  }

 private:
  using Sums = std::array<std::array<TileSums, 2>, tiles>;

  static GPU_FUNCTION InputTile* buffer(int block) {
    return static_cast<InputTile*>(shared_memory()) + (block % 2 * tiles);
  }

  GPU_FUNCTION Codes<format> read(int strip, int block) const {
    return {weights.block<format>(strip, block), lane_index()};
  }

  GPU_FUNCTION void request(int block, int first_token) const {
    constexpr int chunks = tiles * sizeof(InputTile) / sizeof(Chunk);
    const auto* source = reinterpret_cast<const Chunk*>(input.tile(block, first_token));
    auto* target = reinterpret_cast<Chunk*>(buffer(block));
    GPU_UNROLL
    for (int first = 0; first < chunks; first += max_threads) {
      const int chunk = first + thread_index();
      if (chunk < chunks) start_copy(target + chunk, source + chunk, true);
    }
  }

  // By way of shared memory, so that adjacent threads write adjacent outputs.
  GPU_FUNCTION void finish(const Sums& sums, int first_token, int first_column) const {
    auto* by_token = static_cast<float*>(shared_memory());
    sync_block();
    GPU_UNROLL
    for (int index = 0; index < 2 * tiles; ++index) {
      const int offset = (index / 2 * InputTile::tokens * sums_stride) + (index % 2 * set_rows) +
                         (warp_index() * int{strip_rows});
      sums[index / 2][index % 2].write(by_token + offset, sums_stride);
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
