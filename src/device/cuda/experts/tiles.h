// The experts' products for many choices each. A block takes a batch through 128 rows of its
// expert's matrix: of a gated one, 64 from each half.
#pragma once

#include "device/cuda/experts/batches.h"
#include "device/cuda/formats/quantized_product.h"

namespace shardlm::gpu {

template <class Input>
struct ExpertTiles {
  static constexpr int tile_rows = 128;

  ExpertSpan span;
  Epilogue epilogue;  // its output has a row for each choice
  Input input;

  constexpr int tile_outputs() const { return epilogue.gated ? tile_rows / 2 : tile_rows; }
  // Blocks that read the same inputs or weights are near, so that they meet in the L2 cache.
  constexpr int batch_blocks() const {
    return static_cast<int>(divide_up(epilogue.output.columns, tile_outputs()));
  }

  GPU_FUNCTION int first_column() const {
    return block_index().x % batch_blocks() * tile_outputs();
  }
};

template <WeightFormat format>
struct QuantizedTilesKernel : ExpertTiles<RoundedInput> {
  using Gemm = QuantizedGemmKernel<format>;
  static_assert(Gemm::outputs(false) == tile_rows);

  static constexpr int max_threads = Gemm::max_threads;
  static constexpr int min_resident_blocks = Gemm::min_resident_blocks;
  static constexpr int batch_size = Gemm::tokens;
  static constexpr int64_t shared_bytes = Gemm::shared_bytes;

  StoredMatrix weights = StoredMatrix::of(span.first);

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ChoiceBatch batch = span.find<batch_size>(block_index().x / batch_blocks());
    if (batch.count == 0) return;
    Gemm gemm{weights, input, epilogue};
    gemm.weights.matrix.data += batch.expert * span.matrix_step;
    gemm.input.data = input.tile(0, batch.ready_row).data;
    gemm.epilogue.output = rows_of(epilogue.output, batch);
    gemm.multiply(0, first_column());
  }
};

// Both factors pass through shared memory, 64 columns at a time. Warp 2h + t takes half h of the
// rows and, of every 32 tokens, the 16 from 16t on, so that a short batch spares all warps alike.
struct Bf16TilesKernel : ExpertTiles<FloatInput<Bf16>> {
  static constexpr int max_threads = 4 * warp_lanes;
  static constexpr int min_resident_blocks = 2;
  static constexpr int batch_size = 128;
  static constexpr int stages = 3;
  static constexpr int row_chunks = 8;
  static constexpr int stage_chunks = (tile_rows + batch_size) * row_chunks;
  static constexpr int64_t shared_bytes = stages * stage_chunks * sizeof(Chunk);

  bool stores_quads = holds_quads(epilogue.output);
  int half_rows = static_cast<int>(round_up(epilogue.output.columns, strip_rows));

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ChoiceBatch batch = span.find<batch_size>(block_index().x / batch_blocks());
    if (batch.count == 0) return;
    if (batch.count <= 32) {
      multiply<1>(batch);
    } else if (batch.count <= 64) {
      multiply<2>(batch);
    } else if (batch.count <= 96) {
      multiply<3>(batch);
    } else {
      multiply<4>(batch);
    }
    sync_block();
    finish(batch);
  }

 private:
  static constexpr int chunk_columns = sizeof(Chunk) / sizeof(Bf16);
  static constexpr int stage_columns = row_chunks * chunk_columns;
  // The sums end up in shared memory, by token. 8 past a multiple of 32 avoids bank conflicts.
  static constexpr int sums_stride = tile_rows + 8;
  static_assert(batch_size * sums_stride * sizeof(float) <= shared_bytes);

  // The weights' rows come first, and then the tokens'. Each row has its chunks in an order of its
  // own, so that the same chunk of eight rows meets in no bank.
  static GPU_FUNCTION Chunk* chunk_at(int stage, int row, int chunk) {
    return static_cast<Chunk*>(shared_memory()) + (stage * stage_chunks) + (row * row_chunks) +
           (chunk ^ (row % 8));
  }

  // A thread copies one chunk of every 16 rows. What does not exist becomes zeros.
  template <int groups>
  GPU_FUNCTION void request(const ChoiceBatch& batch, int turn, int stage) const {
    constexpr int rows = strip_rows;
    const int row = thread_index() / row_chunks;
    const int column = (turn * stage_columns) + (thread_index() % row_chunks * chunk_columns);
    if (turn * stage_columns < input.columns) {
      const bool is_inside = column < input.columns;
      Chunk* target = chunk_at(stage, row, thread_index() % row_chunks);
      const auto* weights =
          reinterpret_cast<const Bf16*>(span.first.data + (batch.expert * span.matrix_step)) +
          (is_inside ? column : 0);
      GPU_UNROLL
      for (int first = 0; first < tile_rows; first += rows) {
        const bool is_second = epilogue.gated && first >= tile_rows / 2;
        const int output = first_column() + first - (is_second ? tile_rows / 2 : 0);
        const int source = std::min(output, half_rows - rows) + (is_second ? half_rows : 0) + row;
        start_copy(target + (first * row_chunks), weights + (int64_t{source} * input.columns),
                   is_inside);
      }
      const Bf16* tokens = input.row(batch.ready_row + row) + (is_inside ? column : 0);
      GPU_UNROLL
      for (int first = 0; first < 32 * groups; first += rows) {
        start_copy(target + ((tile_rows + first) * row_chunks), tokens + (first * input.stride),
                   is_inside && first + row < batch.count);
      }
    }
    end_copy_group();
  }

  // For each of a warp's groups of 16 tokens, and each 8 of its rows.
  template <int groups>
  using Sums = std::array<std::array<Quad, 8>, groups>;

  template <int groups>
  static GPU_FUNCTION void add_stage(Sums<groups>& sums, int stage) {
    const int lane = lane_index();
    const int token_row = tile_rows + (warp_index() % 2 * 16) + (lane % 16);
    const int weight_row = (warp_index() / 2 * 64) + (lane / 16 * 8) + (lane % 8);
    GPU_UNROLL
    for (int chunk = 0; chunk < row_chunks; chunk += 2) {
      const Chunk* first_tokens = chunk_at(stage, token_row, chunk + (lane / 16));
      const Chunk* first_weights = chunk_at(stage, weight_row, chunk + (lane / 8 % 2));
      std::array<Chunk, groups> tokens;
      GPU_UNROLL
      for (int group = 0; group < groups; ++group) {
        tokens[group] = load_matrices(first_tokens + (group * 32 * row_chunks));
      }
      GPU_UNROLL
      for (int strip = 0; strip < 4; ++strip) {
        const Chunk weights = load_matrices(first_weights + (strip * strip_rows * row_chunks));
        GPU_UNROLL
        for (int group = 0; group < groups; ++group) {
          multiply_add(sums[group][2 * strip], tokens[group], weights[0], weights[1]);
          multiply_add(sums[group][(2 * strip) + 1], tokens[group], weights[2], weights[3]);
        }
      }
    }
  }

  // For a batch of at most 32 * groups.
  template <int groups>
  GPU_FUNCTION void multiply(const ChoiceBatch& batch) const {
    Sums<groups> sums{};
    GPU_NO_UNROLL
    for (int turn = 0; turn + 1 < stages; ++turn) {
      request<groups>(batch, turn, turn);
    }
    GPU_NO_UNROLL
    for (int turn = 0; turn * stage_columns < input.columns; ++turn) {
      finish_copy_groups(stages - 2);
      sync_block();
      request<groups>(batch, turn + stages - 1, (turn + stages - 1) % stages);
      add_stage<groups>(sums, turn % stages);
    }
    sync_block();
    float* target = static_cast<float*>(shared_memory()) +
                    (((warp_index() % 2 * 16) + (lane_index() / 4)) * sums_stride) +
                    (warp_index() / 2 * 64) + (lane_index() % 4 * 2);
    GPU_UNROLL
    for (int index = 0; index < 16 * groups; ++index) {
      const Quad& quad = sums[index / 16][index / 2 % 8];
      const int side = index % 2;
      const int token = (index / 16 * 32) + (8 * side);
      *reinterpret_cast<Pair<float>*>(target + (token * sums_stride) + (index / 2 % 8 * 8)) = {
          {quad[2 * side], quad[(2 * side) + 1]}};
    }
  }

  // A thread takes four adjacent outputs.
  GPU_FUNCTION void finish(const ChoiceBatch& batch) const {
    const int quads = tile_outputs() / 4;
    const int own = thread_index() % quads * 4;
    const int column = first_column() + own;
    if (column >= epilogue.output.columns) return;
    GPU_NO_UNROLL
    for (int token = thread_index() / quads; token < batch.count; token += max_threads / quads) {
      const float* sums = static_cast<float*>(shared_memory()) + (token * sums_stride) + own;
      Quad values = load_quad(sums);
      const Quad gated = epilogue.gated ? load_quad(sums + (tile_rows / 2)) : Quad{};
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        values[index] = epilogue.apply(column + index, values[index], gated[index]);
        if (!stores_quads && column + index < epilogue.output.columns) {
          store(epilogue.output, batch.first + token, column + index, values[index]);
        }
      }
      if (stores_quads) store(epilogue.output, batch.first + token, column, values);
    }
  }
};

}  // namespace shardlm::gpu
