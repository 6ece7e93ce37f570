// Convolve and its gradient. A thread takes one channel through some consecutive tokens.
#include <bit>

#include "device/cuda/activation/functions.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

// The grid's x runs over the tokens, and its y over the channels.
struct Convolving {
  static constexpr int max_threads = 128;
  static constexpr int min_resident_blocks = 4;

  Convolve job;
  int part_tokens;

  constexpr int taps() const { return static_cast<int>(job.filters.columns); }
  constexpr int tokens() const { return static_cast<int>(job.input.rows); }

  // Shared memory has so many floats for each thread, of which its filter comes first.
  Grid grid(int64_t own_floats) const {
    return {.x = divide_up(tokens(), part_tokens),
            .y = divide_up(job.input.columns, max_threads),
            .threads = max_threads,
            .shared_bytes = own_floats * max_threads * size_of(DType::f32)};
  }

  static GPU_FUNCTION float& own(int index) {
    return static_cast<float*>(shared_memory())[(index * max_threads) + thread_index()];
  }

  static GPU_FUNCTION int channel() { return (block_index().y * max_threads) + thread_index(); }
  GPU_FUNCTION int begin() const { return block_index().x * part_tokens; }
  GPU_FUNCTION int end() const { return std::min(begin() + part_tokens, tokens()); }

  // The bound of the sequence that has the part's first token.
  GPU_FUNCTION const int32_t* start() const {
    for (int tap = 0; tap < taps(); ++tap) {
      own(tap) = load(job.filters, channel(), tap);
    }
    const int32_t* bounds = row_of<int32_t>(job.bounds, 0);
    int low = 0;
    for (auto high = static_cast<int>(job.bounds.columns) - 1; high - low > 1;) {
      const int middle = (low + high) / 2;
      (bounds[middle] <= begin() ? low : high) = middle;
    }
    return bounds + low;
  }

  // Earlier taps would reach past the sequence's start. `bound` follows the tokens.
  GPU_FUNCTION int first_tap(int token, const int32_t*& bound) const {
    if (token == bound[1]) ++bound;
    return std::max(0, taps() - 1 - (token - *bound));
  }

  GPU_FUNCTION float input_at(int token, int tap) const {
    return load(job.input, token - (taps() - 1) + tap, channel());
  }

  GPU_FUNCTION Activated activated(int token, int first) const {
    float sum = 0;
    for (int tap = first; tap < taps(); ++tap) {
      sum = fmaf(input_at(token, tap), own(tap), sum);
    }
    return activate(job.activation, sum);
  }
};

struct ConvolveKernel : Convolving {
  GPU_FUNCTION void operator()() const {
    begin_kernel();
    if (channel() >= job.input.columns) return;
    const int32_t* bound = start();
    for (int token = begin(); token < end(); ++token) {
      store(job.output, token, channel(), activated(token, first_tap(token, bound)).value);
    }
  }
};

// An input's gradient is whole once the tokens that read it have passed, so a thread goes on a
// little past its part. After the filter it keeps that's gradient, and then a ring of the inputs'.
struct ConvolveGradientKernel : Convolving {
  Tensor output_gradient;
  Tensor input_gradient;
  Tensor parts;  // [parts * taps, channels]: each one's gradient of the filters
  int ring;      // a power of two

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    if (channel() >= job.input.columns) return;
    const int32_t* bound = start();
    for (int index = 0; index < taps() + ring; ++index) {
      own(taps() + index) = 0;
    }
    for (int token = begin(); token < end() + taps() - 1; ++token) {
      if (token < tokens()) spread(token, first_tap(token, bound));
      const int whole = token - (taps() - 1);
      if (whole < begin()) continue;
      store(input_gradient, whole, channel(), pending(whole));
      pending(whole) = 0;
    }
    for (int tap = 0; tap < taps(); ++tap) {
      row_of<float>(parts, (block_index().x * taps()) + tap)[channel()] = own(taps() + tap);
    }
  }

 private:
  GPU_FUNCTION float& pending(int token) const { return own((2 * taps()) + (token & (ring - 1))); }

  GPU_FUNCTION void spread(int token, int first) const {
    const float gradient = load(output_gradient, token, channel()) * activated(token, first).slope;
    for (int tap = first; tap < taps(); ++tap) {
      const int source = token - (taps() - 1) + tap;
      if (source >= begin()) pending(source) += gradient * own(tap);
      if (token < end()) own(taps() + tap) += gradient * input_at(token, tap);
    }
  }
};

// Adds up the parts in order, with a thread for each channel of each tap.
struct FilterGradientKernel : Elementwise {
  Tensor parts;
  Tensor gradient;
  bool accumulate;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [tap, channel] = place(gradient.rows);
    if (channel >= gradient.rows) return;
    float sum = 0;
    for (int64_t row = tap; row < parts.rows; row += gradient.columns) {
      sum += row_of<float>(parts, row)[channel];
    }
    float& target = row_of<float>(gradient, channel)[tap];
    target = accumulate ? target + sum : sum;
  }
};

void enqueue(Workspace& workspace, const Convolve& kernel) {
  if (kernel.input.empty()) return;
  const ConvolveKernel convolve{{kernel, 16}};
  launch(workspace.stream(), convolve.grid(convolve.taps()), convolve);
}

void enqueue(Workspace& workspace, const ConvolveGradient& kernel) {
  const Tensor& input = kernel.forward.input;
  if (input.empty()) return;
  // More parts would only take more scratch memory.
  constexpr int64_t most_parts = 128;
  const int64_t part_tokens = std::max<int64_t>(16, divide_up(input.rows, most_parts));
  const int64_t taps = kernel.forward.filters.columns;
  Tensor parts =
      Tensor::dense(nullptr, DType::f32, divide_up(input.rows, part_tokens) * taps, input.columns);
  parts.data = workspace.scratch(parts.rows * parts.row_bytes());
  const ConvolveGradientKernel back{{kernel.forward, static_cast<int>(part_tokens)},
                                    kernel.output_gradient,
                                    kernel.input_gradient,
                                    parts,
                                    static_cast<int>(std::bit_ceil(static_cast<uint64_t>(taps)))};
  launch(workspace.stream(), back.grid((2 * taps) + back.ring), back);
  if (kernel.filter_gradient.empty()) return;
  launch(workspace.stream(), Elementwise::grid(taps, input.columns),
         FilterGradientKernel{{}, parts, kernel.filter_gradient, kernel.accumulate_filters});
}

}  // namespace shardlm::gpu
