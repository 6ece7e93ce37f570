// A whole Linear for a few tokens, at the speed at which memory delivers the weights.
//
// Each multiprocessor has two blocks, and each takes its share of the strips, a few in each round.
// A strip's warps take its pieces in turn. The weights pass through shared memory, which starts to
// fill before earlier kernels have ended. How a sum is cut does not depend on the tokens, and so
// neither do a token's bits.
//
// A Product is one format's part in this:
//
//   Input                                    the form of input.h that it multiplies
//   max_tokens, piece_bytes, pieces()        a piece is some columns of a strip
//   request(strip, piece, slot)              a warp starts to copy a piece
//   read(input, piece, first_token, tokens)  a lane's Inputs for a piece
//   add(sums, slot, piece, inputs)           to a lane's Sums
//   write(sums, target, tokens)              as [tokens, strip_rows]
#pragma once

#include "device/cuda/matmul/epilogue.h"
#include "device/cuda/matmul/input.h"
#include "device/cuda/matmul/piece_ring.h"

namespace shardlm::gpu {

// A Product's `write` for sums as tensor cores leave them, with eight tokens in a tile.
template <size_t tiles>
GPU_FUNCTION void write_tiles(const std::array<Quad, tiles>& sums, float* target, int tokens) {
  GPU_UNROLL
  for (int index = 0; index < 4 * int{tiles}; ++index) {
    const int token = (index / 4 * 8) + (lane_index() % 4 * 2) + (index % 2);
    const int row = (lane_index() / 4) + (index % 4 / 2 * 8);
    if (token < tokens) target[(token * strip_rows) + row] = sums[index / 4][index % 4];
  }
}

// Where a block finds its ready input.
enum class InputPlace {
  global,
  copied,  // into its shared memory
  made,    // there, by the block itself
};

struct MatVec {
  static constexpr int warps = RawInput::warps;
  static constexpr int max_threads = RawInput::threads;
  static constexpr int min_resident_blocks = 2;

  RawInput source;
  Epilogue epilogue;
  int strips;  // of each half
  int blocks;
  int strip_warps;
  InputPlace input_place;
  // Shared memory holds a Team's sums, each warp's sums, the input, and then the warps' rings.
  int input_offset;
  int rings_offset;
  int ring_depth;

  constexpr int halves() const { return epilogue.gated ? 2 : 1; }
  constexpr int round_strips() const { return warps / (strip_warps * halves()); }
};

// The grid's y runs over batches of tokens.
template <class Product>
struct MatVecKernel : MatVec {
  using Input = typename Product::Input;

  Product product;
  Input ready;

  GPU_FUNCTION void operator()() const {
    let_next_kernel_start();
    const Work work(*this);
    Ring ring(shared(rings_offset), ring_depth);
    Cursor requested{work.first_strip + work.own_strip, work.first_piece};
    GPU_NO_UNROLL
    for (int slot = 0; slot < ring_depth; ++slot) {
      request(ring, work, requested);
    }
    const Input input = find_input();

    // Inputs may come from far, so they are read two pieces ahead. Those past the end are not used.
    const auto read = [&](int piece) {
      return product.read(input, std::min(piece, work.pieces - 1), work.first_token, work.tokens);
    };
    GPU_NO_UNROLL
    for (int first = work.first_strip; first < work.end_strip; first += work.round_strips) {
      const float residual = residual_of(output_of(work, first, thread_index()));
      typename Product::Sums sums{};
      const auto take = [&](int piece, typename Product::Inputs& inputs) {
        product.add(sums, ring.receive(), piece, inputs);
        inputs = read(piece + (2 * strip_warps));
        request(ring, work, requested);
      };
      if (first + work.own_strip < work.end_strip) {
        auto even = read(work.first_piece);
        auto odd = read(work.first_piece + strip_warps);
        GPU_NO_UNROLL
        for (int piece = work.first_piece; piece < work.pieces; piece += 2 * strip_warps) {
          take(piece, even);
          if (piece + strip_warps < work.pieces) take(piece + strip_warps, odd);
        }
      }
      if (first > work.first_strip) sync_block();
      product.write(sums, sums_of(work, warp_index()), work.tokens);
      sync_block();
      finish(work, first, residual);
    }
  }

 private:
  using Ring = PieceRing<Product::piece_bytes>;

  // Warps are in the order of a round's strips, then of a strip's halves, then of its pieces.
  struct Work {
    int first_strip;
    int end_strip;
    int round_strips;
    int own_strip;  // in a round
    int half_offset;
    int first_piece;
    int pieces;
    int first_token;
    int tokens;

    GPU_FUNCTION explicit Work(const MatVecKernel& kernel)
        : first_strip(kernel.strips * block_index().x / kernel.blocks),
          end_strip(kernel.strips * (block_index().x + 1) / kernel.blocks),
          round_strips(kernel.round_strips()),
          own_strip(warp_index() / (kernel.strip_warps * kernel.halves())),
          half_offset(warp_index() / kernel.strip_warps % kernel.halves() * kernel.strips),
          first_piece(warp_index() % kernel.strip_warps),
          pieces(kernel.product.pieces()),
          first_token(block_index().y * Product::max_tokens),
          tokens(std::min(static_cast<int>(kernel.source.input.rows) - first_token,
                          int{Product::max_tokens})) {}
  };

  struct Cursor {
    int strip;
    int piece;
  };

  struct Output {
    bool exists;
    int strip;  // in its round
    int token;  // among all
    int column;
  };

  static GPU_FUNCTION std::byte* shared(int offset) {
    return static_cast<std::byte*>(shared_memory()) + offset;
  }

  static GPU_FUNCTION float* sums_of(const Work& work, int warp) {
    return reinterpret_cast<float*>(shared(Team::shared_bytes)) +
           (warp * work.tokens * int{strip_rows});
  }

  GPU_FUNCTION void request(Ring& ring, const Work& work, Cursor& next) const {
    ring.request([&](std::byte* slot) {
      if (next.strip < work.end_strip && next.piece < work.pieces) {
        product.request(work.half_offset + next.strip, next.piece, slot);
      }
    });
    next.piece += strip_warps;
    if (next.piece >= work.pieces) next = {next.strip + work.round_strips, work.first_piece};
  }

  // It waits for earlier kernels.
  GPU_FUNCTION Input find_input() const {
    Input input = ready;
    if (input_place != InputPlace::global) input.data = shared(input_offset);
    if (input_place == InputPlace::made) {
      source.template ready<InputKind::small>(0, 0, input);
    } else {
      wait_for_earlier_kernels();
      copy_input();
    }
    sync_block();
    return input;
  }

  GPU_FUNCTION void copy_input() const {
    constexpr int batch = 4;
    const int chunks = (rings_offset - input_offset) / int{sizeof(Chunk)};
    GPU_NO_UNROLL
    for (int first = thread_index(); first < chunks; first += batch * max_threads) {
      std::array<Chunk, batch> values{};
      GPU_UNROLL
      for (int index = 0; index < batch; ++index) {
        const int chunk = first + (index * max_threads);
        if (chunk < chunks) values[index] = reinterpret_cast<const Chunk*>(ready.data)[chunk];
      }
      GPU_UNROLL
      for (int index = 0; index < batch; ++index) {
        const int chunk = first + (index * max_threads);
        if (chunk < chunks) reinterpret_cast<Chunk*>(shared(input_offset))[chunk] = values[index];
      }
    }
  }

  GPU_FUNCTION Output output_of(const Work& work, int first_strip, int index) const {
    const int line = index / int{strip_rows};
    const int strip = line & (work.round_strips - 1);
    const int token = line / work.round_strips;
    const int column = ((first_strip + strip) * int{strip_rows}) + (index % int{strip_rows});
    return {token < work.tokens && first_strip + strip < work.end_strip &&
                column < epilogue.output.columns,
            strip, work.first_token + token, column};
  }

  GPU_FUNCTION float residual_of(const Output& output) const {
    return output.exists ? epilogue.residual(output.token, output.column) : 0.0F;
  }

  // Adds the warps' sums in a fixed order. `residual` is that of this thread's first output.
  GPU_FUNCTION void finish(const Work& work, int first_strip, float residual) const {
    const int count = work.round_strips * work.tokens * int{strip_rows};
    GPU_NO_UNROLL
    for (int index = thread_index(); index < count; index += max_threads) {
      const Output output = output_of(work, first_strip, index);
      if (!output.exists) continue;
      if (index >= max_threads) residual = residual_of(output);
      const int offset =
          ((output.token - work.first_token) * int{strip_rows}) + (index % int{strip_rows});
      const int first_warp = output.strip * halves() * strip_warps;
      std::array<float, 2> sums{};
      GPU_UNROLL
      for (int warp = 0; warp < warps; ++warp) {
        if (warp >= halves() * strip_warps) break;
        const float sum = sums_of(work, first_warp + warp)[offset];
        sums[0] += warp < strip_warps ? sum : 0.0F;
        sums[1] += warp < strip_warps ? 0.0F : sum;
      }
      store(epilogue.output, output.token, output.column,
            residual + epilogue.apply(output.column, sums[0], sums[1]));
    }
  }
};

}  // namespace shardlm::gpu
