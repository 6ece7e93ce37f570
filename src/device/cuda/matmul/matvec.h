// A whole Linear for a few tokens, at the speed at which memory delivers the weights.
//
// A block takes one strip of 16 rows; of a gated matrix, its odd warps take the strip of the second
// half. A strip's warps take turns along the columns. In each step of a turn, lane 4r + c loads
// chunk c of rows r and r + 8.
#pragma once

#include "device/cuda/common.h"
#include "device/cuda/matmul/epilogue.h"
#include "device/cuda/matmul/input.h"

namespace shardlm::gpu {

// A strip times up to 8 * tiles tokens, on tensor cores. A sum may take its terms in any order, so
// a chunk's pairs go to the instruction as they lie, and the inputs' pairs likewise.
template <int tiles>
struct Bf16Product {
  using Element = Bf16;
  static constexpr int max_tokens = 8 * tiles;
  using Inputs = std::array<Chunk, tiles>;

  std::array<Quad, tiles> sums{};

  static GPU_FUNCTION int token_of(int input) { return (8 * input) + (lane_index() / 4); }

  GPU_FUNCTION void add(const Chunk& upper, const Chunk& lower, const Inputs& inputs) {
    GPU_UNROLL
    for (int tile = 0; tile < tiles; ++tile) {
      const Chunk& input = inputs[tile];
      multiply_add(sums[tile], {{upper[0], lower[0], upper[1], lower[1]}}, input[0], input[1]);
      multiply_add(sums[tile], {{upper[2], lower[2], upper[3], lower[3]}}, input[2], input[3]);
    }
  }

  // `target` is [tokens, strip_rows].
  GPU_FUNCTION void write(float* target, int tokens) const {
    GPU_UNROLL
    for (int index = 0; index < 4 * tiles; ++index) {
      const int token = (index / 4 * 8) + (lane_index() % 4 * 2) + (index % 2);
      const int row = (lane_index() / 4) + (index % 4 / 2 * 8);
      if (token < tokens) {
        target[(token * strip_rows) + row] = sums[index / 4][index % 4];
      }
    }
  }
};

template <int most_tokens>
struct F32Product {
  using Element = float;
  static constexpr int max_tokens = most_tokens;
  using Inputs = std::array<Chunk, max_tokens>;

  std::array<std::array<float, 2>, max_tokens> sums{};

  static GPU_FUNCTION int token_of(int input) { return input; }

  GPU_FUNCTION void add(const Chunk& upper, const Chunk& lower, const Inputs& inputs) {
    GPU_UNROLL
    for (int index = 0; index < 4 * max_tokens; ++index) {
      const float input = float_from_bits(inputs[index / 4][index % 4]);
      sums[index / 4][0] += float_from_bits(upper[index % 4]) * input;
      sums[index / 4][1] += float_from_bits(lower[index % 4]) * input;
    }
  }

  GPU_FUNCTION void write(float* target, int tokens) const {
    GPU_UNROLL
    for (int index = 0; index < 2 * max_tokens; ++index) {
      const int token = index / 2;
      const float sum = warp_sum<4>(sums[token][index % 2]);
      if (token < tokens && lane_index() % 4 == 0) {
        target[(token * strip_rows) + (lane_index() / 4) + (index % 2 * 8)] = sum;
      }
    }
  }
};

struct MatVec {
  // A block has a multiple of this many.
  static constexpr int min_warps = 8;

  Tensor weights;  // with their padding
  HeldInput source;
  // If not 0, each block readies the input in its shared memory, with this many threads a token.
  // Otherwise the input is ready as it is.
  int team_threads;
  // How much of each row to ask for while earlier kernels finish.
  int prefetch_bytes;
  Epilogue epilogue;

  // Shared memory holds the Team's sums, then each warp's sums, then the readied input.
  static constexpr int64_t input_offset(int64_t warps, int64_t tokens) {
    return Team::shared_bytes + (warps * tokens * strip_rows * int64_t{sizeof(float)});
  }
};

template <class Product>
struct MatVecKernel : MatVec {
  static constexpr int max_threads = 512;
  static constexpr int min_resident_blocks = sizeof(typename Product::Element) == 2 ? 2 : 1;

  using Element = typename Product::Element;

  GPU_FUNCTION void operator()() const {
    const int row = strip_warp() + (lane_index() * strip_warps());
    if (row < strip_rows) prefetch(strip_row(row), prefetch_bytes);
    if (block_index().x == 0 && thread_index() == 0) source.prefetch_weight();
    wait_for_earlier_kernels();
    let_next_kernel_start();

    auto* shared = static_cast<std::byte*>(shared_memory());
    const Element* input = row_of<Element>(source.input, 0);
    int64_t stride = source.input.stride;
    if (team_threads > 0) {
      auto* ready = reinterpret_cast<Element*>(shared + input_offset(warps(), tokens()));
      const int token = std::min(thread_index() / team_threads, tokens());
      source.write_row(Team{team_threads}, token, ready + (token * weights.columns));
      sync_block();
      input = ready;
      stride = weights.columns;
    }
    const Product product = multiply(input, stride);
    finish(product, reinterpret_cast<float*>(shared + Team::shared_bytes));
  }

 private:
  static constexpr int chunk_columns = sizeof(Chunk) / sizeof(Element);
  static constexpr int step_columns = 4 * chunk_columns;
  static constexpr int steps = 4;
  static constexpr int turn_columns = steps * step_columns;

  // Where this lane's chunks of the first step are. A token past the last has none.
  struct Sources {
    const Element* upper;
    const Element* lower;
    std::array<const Element*, std::tuple_size_v<typename Product::Inputs>> inputs;
  };

  static GPU_FUNCTION int warps() { return block_threads() / warp_lanes; }
  GPU_FUNCTION int tokens() const { return static_cast<int>(source.input.rows); }

  // Of the warps that share this warp's strip: how many there are, and which one it is.
  GPU_FUNCTION int strip_warps() const { return epilogue.gated ? warps() / 2 : warps(); }
  GPU_FUNCTION int strip_warp() const { return epilogue.gated ? warp_index() / 2 : warp_index(); }

  GPU_FUNCTION const Element* strip_row(int row) const {
    const int64_t half = epilogue.gated && warp_index() % 2 == 1 ? weights.rows / 2 : 0;
    return row_of<Element>(weights, half + (block_index().x * strip_rows) + row);
  }

  GPU_FUNCTION Product multiply(const Element* input, int64_t stride) const {
    const int own_column = lane_index() % 4 * chunk_columns;
    Sources sources{strip_row(lane_index() / 4) + own_column,
                    strip_row((lane_index() / 4) + 8) + own_column,
                    {}};
    GPU_UNROLL
    for (size_t index = 0; index < sources.inputs.size(); ++index) {
      const int token = Product::token_of(index);
      if (token < tokens()) sources.inputs[index] = input + (token * stride) + own_column;
    }

    const auto columns = static_cast<int>(weights.columns);
    const int round_columns = strip_warps() * turn_columns;
    Product product;
    int first = strip_warp() * turn_columns;
    GPU_NO_UNROLL
    for (; first + turn_columns <= columns; first += round_columns) {
      take_steps<steps>(product, sources, first, true);
    }
    GPU_NO_UNROLL
    for (; first < columns; first += step_columns) {
      take_steps<1>(product, sources, first, first + own_column < columns);
    }
    return product;
  }

  // All their loads are in flight at once.
  template <int count>
  static GPU_FUNCTION void take_steps(Product& product, const Sources& sources, int first,
                                      bool is_inside) {
    std::array<Chunk, count> upper{};
    std::array<Chunk, count> lower{};
    std::array<typename Product::Inputs, count> inputs{};
    GPU_UNROLL
    for (int step = 0; step < count; ++step) {
      if (is_inside) {
        upper[step] = load_once(sources.upper + first + (step * step_columns));
        lower[step] = load_once(sources.lower + first + (step * step_columns));
      }
    }
    GPU_UNROLL
    for (int step = 0; step < count; ++step) {
      GPU_UNROLL
      for (size_t index = 0; index < sources.inputs.size(); ++index) {
        const Element* row = sources.inputs[index];
        if (is_inside && row != nullptr) {
          inputs[step][index] =
              *reinterpret_cast<const Chunk*>(row + first + (step * step_columns));
        }
      }
      product.add(upper[step], lower[step], inputs[step]);
    }
  }

  // Adds the warps' sums in a fixed order, with a thread for each output.
  GPU_FUNCTION void finish(const Product& product, float* by_warp) const {
    constexpr int rows = strip_rows;
    const int count = tokens() * rows;
    const int token = thread_index() / rows;
    const int column = (block_index().x * rows) + (thread_index() % rows);
    const bool has_output = token < tokens() && column < epilogue.output.columns;
    const float residual = has_output ? epilogue.residual(token, column) : 0.0F;
    product.write(by_warp + (warp_index() * count), tokens());
    sync_block();
    if (!has_output) return;

    // Of the even warps, and of the odd.
    std::array<float, 2> sums{};
    GPU_NO_UNROLL
    for (int first = 0; first < warps(); first += min_warps) {
      GPU_UNROLL
      for (int warp = 0; warp < min_warps; ++warp) {
        sums[warp % 2] += by_warp[((first + warp) * count) + thread_index()];
      }
    }
    const float sum = epilogue.gated ? sums[0] : sums[0] + sums[1];
    store(epilogue.output, token, column, residual + epilogue.apply(column, sum, sums[1]));
  }
};

}  // namespace shardlm::gpu
