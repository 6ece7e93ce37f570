// Gated DeltaNet, token by token in f32, so that a prompt is read with generation's arithmetic.
//
// A slot holds each head's matrix in bands of 32 value columns, which never meet, and then the
// convolution's latest inputs and the journal's, oldest first, and the journal's controls. A band
// stays in the first-level cache while tokens pass.
#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "device/cpu/activation/functions-inl.h"
#include "device/cpu/delta_rule/band-inl.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/norm/standardize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t block_tokens = 64;
constexpr int usual_taps = 4;

// One run's view of the kernel's tensors.
class Sequence {
 public:
  Sequence(const DeltaRule& kernel, int64_t index)
      : run(*kernel.runs.row<Run>(index)),
        slots(*kernel.state_runs.row<StateRun>(index)),
        kernel_(kernel),
        shape_(kernel.states.shape) {}

  float* matrix(int32_t slot, int64_t head) const {
    return reinterpret_cast<float*>(kernel_.states.data + (slot * shape_.slot_bytes())) +
           (head * shape_.head_floats());
  }

  float* history(int32_t slot, int64_t row) const {
    return matrix(slot, shape_.value_heads) + (row * shape_.channels());
  }

  float* journaled_controls(int32_t slot, int64_t row) const {
    return history(slot, shape_.input_rows()) + (row * 2 * shape_.value_heads);
  }

  // The convolution's input at one of the run's tokens, or before them. Null stands for zeros.
  const float* input(int64_t token) const {
    if (token >= 0) return kernel_.inputs.row<float>(run.first_token + token);
    if (slots.source == no_slot) return nullptr;
    return history(slots.source, token + slots.replayed + shape_.taps - 1);
  }

  const float* controls(int64_t token) const {
    if (token >= 0) return kernel_.controls.row<float>(run.first_token + token);
    return journaled_controls(slots.source, token + slots.replayed);
  }

  // For a state after `settled` tokens, with the `tentative` that follow in its journal. Oldest
  // first, so that a slot may be its own source.
  void remember(int32_t slot, int64_t settled, int64_t tentative) const {
    const auto bytes = static_cast<size_t>(shape_.channels()) * sizeof(float);
    for (int64_t row = 0; row + 1 < shape_.taps + tentative; ++row) {
      if (const float* source = input(settled - (shape_.taps - 1) + row)) {
        std::memmove(history(slot, row), source, bytes);
      } else {
        std::memset(history(slot, row), 0, bytes);
      }
    }
    for (int64_t row = 0; row < tentative; ++row) {
      std::memmove(journaled_controls(slot, row), controls(settled + row),
                   2 * shape_.value_heads * sizeof(float));
    }
  }

  // Counted from the run's first token, so it may be negative.
  int64_t settled() const { return run.tokens - slots.tentative; }

  Run run;
  StateRun slots;

 private:
  const DeltaRule& kernel_;
  StateShape shape_;
};

// These short pieces of many rows are too far apart for the processor to foresee.
void fetch_channels(const float* row, Range channels) {
  for (int64_t channel = channels.begin; row != nullptr && channel < channels.end;
       channel += strip_rows) {
    __builtin_prefetch(row + channel);
  }
}

// The published models' convolution, for a token whose inputs are all there. With nothing to decide
// in the loop, the activations of several vectors overlap.
HWY_INLINE void convolve_usual(const Tensor& filters, const float* const* inputs, Range channels,
                               float* target) {
  const float* weights = filters.row<float>(0);
  const int64_t stride = filters.stride;
  const std::array rows{inputs[0], inputs[1], inputs[2], inputs[3]};
#pragma GCC unroll 2
  for (int64_t channel = channels.begin; channel < channels.end; channel += lanes) {
    Vector sum = splat(0);
#pragma GCC unroll 4
    for (int tap = 0; tap < usual_taps; ++tap) {
      sum = hn::MulAdd(load(rows[tap] + channel), load(weights + (tap * stride) + channel), sum);
    }
    store(activate(Activation::silu, sum), target + (channel - channels.begin));
  }
}

// Fills a row of `target` for each token, with zeros up to the row's end.
void convolve(const DeltaRule& kernel, const Sequence& sequence, Range tokens, Range channels,
              float* target, int64_t stride) {
  const int64_t taps = kernel.filters.rows;
  const bool is_usual =
      taps == usual_taps && kernel.activation == Activation::silu && channels.size() == stride;
  const Activation activation = kernel.activation;
  for (int64_t token = tokens.begin; token < tokens.end; ++token, target += stride) {
    const float* inputs[max_taps];
    for (int64_t tap = 0; tap < taps; ++tap) {
      inputs[tap] = sequence.input(token - (taps - 1) + tap);
    }
    if (token + 8 < sequence.run.tokens) fetch_channels(sequence.input(token + 8), channels);
    if (is_usual && inputs[0] != nullptr) {
      convolve_usual(kernel.filters, inputs, channels, target);
      continue;
    }
    for (int64_t index = 0; index < stride; index += lanes) {
      const int64_t channel = channels.begin + index;
      const int64_t left = channels.end - channel;
      Vector sum = splat(0);
      for (int64_t tap = 0; tap < taps && left > 0; ++tap) {
        const Vector input = inputs[tap] == nullptr ? splat(0) : load(inputs[tap] + channel, left);
        sum = hn::MulAdd(input, load(kernel.filters.row<float>(tap) + channel, left), sum);
      }
      store(activate(activation, sum), target + index);
    }
  }
}

void write_outputs(const DeltaRule& kernel, int64_t token, int64_t head, float* values) {
  const StateShape& shape = kernel.states.shape;
  const int64_t first = head * shape.value_dim;
  const float* gate = kernel.inputs.row<float>(token) + shape.channels() + first;
  const Row output(kernel.output, token, first);
  normalize(kernel.norm, values, shape.value_dim, values);
  for (int64_t index = 0; index < shape.value_dim; index += lanes) {
    const int64_t left = shape.value_dim - index;
    const Vector open = activate(kernel.gate_activation, load(gate + index, left));
    output.set(hn::Mul(load(values + index, left), open), index, left);
  }
}

// Takes one head's matrix through at most block_tokens tokens.
void advance(const DeltaRule& kernel, const Sequence& sequence, int64_t head, Range tokens,
             const float* source, float* matrix, float* scratch) {
  const StateShape& shape = kernel.states.shape;
  const int64_t key_stride = round_up(shape.key_dim, band_columns);
  const int64_t value_stride = round_up(shape.value_dim, band_columns);
  float* const queries = scratch;
  float* const keys = queries + (block_tokens * key_stride);
  float* const values = keys + (block_tokens * key_stride);

  const int64_t key_head = (kernel.group_offset + head) / kernel.group_size;
  const int64_t first_value = (2 * shape.key_heads * shape.key_dim) + (head * shape.value_dim);
  const auto head_at = [&](int64_t index) { return Range{index, index + 1}.scaled(shape.key_dim); };
  const std::array channels{head_at(key_head), head_at(shape.key_heads + key_head),
                            Range{first_value, first_value + shape.value_dim}};
  for (const Range part : channels) {
    for (int64_t tap = 0; tap < shape.taps; ++tap) {
      fetch_channels(kernel.filters.row<float>(tap), part);
      fetch_channels(sequence.input(tokens.begin - tap), part);
    }
  }
  convolve(kernel, sequence, tokens, channels[0], queries, key_stride);
  convolve(kernel, sequence, tokens, channels[1], keys, key_stride);
  convolve(kernel, sequence, tokens, channels[2], values, value_stride);

  Control controls[block_tokens];
  const int64_t first_token = sequence.run.first_token + tokens.begin;
  const double rate = std::exp(double{kernel.log_rates.row<float>(0)[head]});
  const float query_length = 1 / std::sqrt(static_cast<float>(shape.key_dim));
  for (int64_t token = 0; token < tokens.size(); ++token) {
    scale_to_length(query_length, queries + (token * key_stride), key_stride);
    scale_to_length(1, keys + (token * key_stride), key_stride);
    const float* own = sequence.controls(tokens.begin + token) + head;
    controls[token] = control_of(
        own[0], double{own[shape.value_heads]} + kernel.step_biases.row<float>(0)[head], rate);
  }

  for (int64_t column = 0; column < value_stride; column += band_columns) {
    float* band = matrix + (column * shape.key_dim);
    const auto bytes = static_cast<size_t>(band_columns * shape.key_dim) * sizeof(float);
    if (source == nullptr) {
      std::memset(band, 0, bytes);
    } else if (source != matrix) {
      std::memcpy(band, source + (column * shape.key_dim), bytes);
    }
    advance_band({.band = band,
                  .key_dim = shape.key_dim,
                  .tokens = tokens.size(),
                  .controls = controls,
                  .queries = queries,
                  .keys = keys,
                  .key_stride = key_stride,
                  .values = values + column,
                  .value_stride = value_stride});
  }
  for (int64_t token = std::max<int64_t>(0, -tokens.begin); token < tokens.size(); ++token) {
    write_outputs(kernel, first_token + token, head, values + (token * value_stride));
  }
}

void advance_head(const DeltaRule& kernel, int64_t run, int64_t head, float* scratch) {
  const Sequence sequence(kernel, run);
  const StateRun& slots = sequence.slots;
  const int64_t head_floats = kernel.states.shape.head_floats();
  const bool saves = slots.saved != no_slot;
  const float* source = slots.source == no_slot ? nullptr : sequence.matrix(slots.source, head);
  float* matrix = sequence.matrix(slots.target, head);
  float* tentative_matrix = std::exchange(scratch, scratch + head_floats);
  for (int64_t done = -slots.replayed; done < sequence.settled(); source = matrix) {
    const int64_t stop = saves && done < slots.saved_after ? slots.saved_after : sequence.settled();
    const Range tokens{done, std::min(stop, done + block_tokens)};
    advance(kernel, sequence, head, tokens, source, matrix, scratch);
    done = tokens.end;
    if (saves && done == slots.saved_after) {
      std::copy_n(matrix, head_floats, sequence.matrix(slots.saved, head));
    }
  }
  if (slots.tentative == 0) return;
  advance(kernel, sequence, head, {sequence.settled(), sequence.run.tokens}, matrix,
          tentative_matrix, scratch);
}

void run_on_cpu(const DeltaRule& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  const StateShape& shape = kernel.states.shape;
  const int64_t token_floats =
      (2 * round_up(shape.key_dim, band_columns)) + round_up(shape.value_dim, band_columns);
  const int64_t scratch_floats = shape.head_floats() + (block_tokens * token_floats);
  // By head first, which gives each thread a part of a long run.
  const int64_t runs = kernel.runs.rows;
  context.for_each_with_bytes(shape.value_heads * runs, scratch_floats * size_of(DType::f32),
                              [&](int64_t index, std::byte* scratch) {
                                advance_head(kernel, index % runs, index / runs,
                                             reinterpret_cast<float*>(scratch));
                              });
  context.team().for_each(runs, [&](int64_t run) {
    const Sequence sequence(kernel, run);
    const StateRun& slots = sequence.slots;
    if (slots.saved != no_slot) sequence.remember(slots.saved, slots.saved_after, 0);
    sequence.remember(slots.target, sequence.settled(), slots.tentative);
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
