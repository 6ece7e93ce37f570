// The experts' products for few choices each, at the speed at which memory delivers the weights.
// They use the Products of matmul/matvec.h. A warp takes a whole strip of one expert from left to
// right, so a choice's bits depend neither on the other choices nor on the grid.
//
// A Format says how its Product serves experts:
//
//   Product, product(matrix)     for eight tokens at least
//   moved(product, bytes)        the same for a matrix that lies so much further on
//   input(shape, rows)           the Product's Input with no memory yet, and its input_bytes
//   Tiles                        the kernel of tiles.h for many choices, or void
#pragma once

#include "device/cuda/experts/inputs.h"
#include "device/cuda/matmul/matvec.h"

namespace shardlm::gpu {

// Its weights set out when it is made.
template <class Product>
class StreamedStrip {
 public:
  GPU_FUNCTION StreamedStrip(const Product& product, int strip, std::byte* rings, int depth)
      : product_(product), strip_(strip), ring_(rings, depth) {
    GPU_NO_UNROLL
    for (int slot = 0; slot < depth; ++slot) {
      request();
    }
  }

  // Writes the sums as [tokens, strip_rows].
  GPU_FUNCTION void multiply(const typename Product::Input& input, int first_row, int tokens,
                             float* target) {
    const int pieces = product_.pieces();
    // Inputs may come from far, so they are read two pieces ahead.
    const auto read = [&](int piece) {
      return product_.read(input, std::min(piece, pieces - 1), first_row, tokens);
    };
    typename Product::Sums sums{};
    const auto take = [&](int piece, typename Product::Inputs& inputs) {
      product_.add(sums, ring_.receive(), piece, inputs);
      inputs = read(piece + 2);
      request();
    };
    auto even = read(0);
    auto odd = read(1);
    GPU_NO_UNROLL
    for (int piece = 0; piece < pieces; piece += 2) {
      take(piece, even);
      if (piece + 1 < pieces) take(piece + 1, odd);
    }
    product_.write(sums, target, tokens);
  }

 private:
  GPU_FUNCTION void request() {
    ring_.request([&](std::byte* slot) {
      if (requested_ < product_.pieces()) product_.request(strip_, requested_, slot);
    });
    ++requested_;
  }

  Product product_;
  int strip_;
  int requested_ = 0;
  PieceRing<Product::piece_bytes> ring_;
};

GPU_FUNCTION std::byte* shared_at(int offset) {
  return static_cast<std::byte*>(shared_memory()) + offset;
}

struct ExpertStrips {
  static constexpr int warps = RawInput::warps;
  static constexpr int max_threads = RawInput::threads;
  static constexpr int min_resident_blocks = 2;
  static constexpr int batch_size = tile_tokens;
  static constexpr int warp_sums = batch_size * strip_rows;
  // Shared memory holds a Team's sums, each warp's sums, any input, and then the warps' rings.
  static constexpr int input_offset = Team::shared_bytes + (warps * warp_sums * sizeof(float));

  ExpertSpan span;
  Epilogue epilogue;  // its output has a row for each choice
  // If it has an input, that is one token, which each block readies for itself.
  RawInput source;
  int strips;  // of each half
  int block_strips;
  int rings_offset;
  int ring_depth;

  constexpr int halves() const { return epilogue.gated ? 2 : 1; }
  constexpr int batch_blocks() const { return (strips + block_strips - 1) / block_strips; }
};

// A block takes a batch through a few strips. Of a gated matrix, odd warps take the second half.
template <class Format>
struct ExpertStripsKernel : ExpertStrips {
  using Product = typename Format::Product;

  Product product;
  typename Product::Input ready;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ChoiceBatch batch = span.find<batch_size>(block_index().x / batch_blocks());
    if (batch.count == 0) return;
    const int first_strip = block_index().x % batch_blocks() * block_strips;
    const int strip = first_strip + (warp_index() / halves());
    const bool has_strip = strip < std::min(first_strip + block_strips, strips);
    StreamedStrip<Product> stream(Format::moved(product, batch.expert * span.matrix_step),
                                  strip + (warp_index() % halves() * strips),
                                  shared_at(has_strip ? rings_offset : 0),
                                  has_strip ? ring_depth : 0);

    auto input = ready;
    const bool makes_input = source.input.data != nullptr;
    if (makes_input) {
      input.data = shared_at(input_offset);
      source.template ready<InputKind::small>(0, 0, input);
      sync_block();
    }
    auto* sums = reinterpret_cast<float*>(shared_at(Team::shared_bytes));
    if (has_strip) {
      stream.multiply(input, makes_input ? 0 : batch.ready_row, batch.count,
                      sums + (warp_index() * warp_sums));
    }
    sync_block();
    finish(batch, first_strip * int{strip_rows}, sums);
  }

 private:
  GPU_FUNCTION void finish(const ChoiceBatch& batch, int first_column, const float* sums) const {
    constexpr int rows = strip_rows;
    const int columns = block_strips * rows;
    GPU_NO_UNROLL
    for (int index = thread_index(); index < batch.count * columns; index += max_threads) {
      const int token = index / columns;
      const int own = index % columns;
      const int column = first_column + own;
      if (column >= epilogue.output.columns) continue;
      const float* sum = sums + (own / rows * halves() * warp_sums) + (token * rows) + (own % rows);
      store(epilogue.output, batch.first + token, column,
            epilogue.apply(column, sum[0], epilogue.gated ? sum[warp_sums] : 0.0F));
    }
  }
};

struct LoneTokenDown {
  static constexpr int most_choices = 16;
  static constexpr int max_threads = most_choices * warp_lanes;
  static constexpr int min_resident_blocks = 1;
  // Shared memory holds each warp's sums and weight, each one's input, and then their rings.
  static constexpr int warp_floats = strip_rows + 4;
  static constexpr int input_offset = most_choices * warp_floats * sizeof(float);

  ExpertSpan span;
  Tensor input;
  const float* weights;
  Tensor output;
  int input_bytes;
  int rings_offset;
  int ring_depth;
};

// All of ExpertsDown for one token. A block takes one strip, with a warp for each choice.
template <class Format>
struct LoneTokenDownKernel : LoneTokenDown {
  using Product = typename Format::Product;

  Product product;
  typename Product::Input ready;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int column = (block_index().x * int{strip_rows}) + thread_index();
    const bool has_output = thread_index() < strip_rows && column < output.columns;
    float total = has_output ? load(output, 0, column) : 0.0F;
    const int choices = span.bounds[span.experts] - span.bounds[0];
    auto* sums = static_cast<float*>(shared_memory());
    if (warp_index() < choices) multiply(sums + (warp_index() * warp_floats));
    sync_block();
    if (!has_output) return;
    for (int choice = 0; choice < choices; ++choice) {
      const float* own = sums + (choice * warp_floats);
      total = fmaf(own[strip_rows], own[thread_index()], total);
    }
    store(output, 0, column, total);
  }

 private:
  GPU_FUNCTION void multiply(float* target) const {
    const ChoiceBatch choice = span.find<1>(warp_index());
    StreamedStrip<Product> stream(Format::moved(product, choice.expert * span.matrix_step),
                                  block_index().x, shared_at(rings_offset), ring_depth);
    const float weight = weights[*span.origin + choice.first];
    auto own = ready;
    own.data = shared_at(input_offset + (warp_index() * input_bytes));
    ChosenRow{input, choice.first, span.column_scales(choice.expert)}.ready(
        0, std::numeric_limits<int>::max(), own, 0);
    sync_warp();
    stream.multiply(own, 0, 1, target);
    if (lane_index() == 0) target[strip_rows] = weight;
  }
};

}  // namespace shardlm::gpu
