// The recurrent layer, and the states that it keeps.
#pragma once

#include "device/ops/activation.h"
#include "device/ops/attention.h"
#include "device/ops/norm.h"

namespace shardlm {

// Of a key or a value.
constexpr int64_t max_delta_dim = 256;

constexpr int64_t max_tentative_tokens = 7;

// What a recurrent layer remembers of one sequence: a matrix for each value head, the convolution's
// latest inputs, and a journal. That has the inputs of tentative tokens, which the matrices have
// not taken in, so that any number of them can be taken back.
struct StateShape {
  // A matrix's columns are padded to a multiple of this.
  static constexpr int64_t band_columns = 32;

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  int64_t taps = 1;

  constexpr int64_t channels() const {
    return (2 * key_heads * key_dim) + (value_heads * value_dim);
  }
  constexpr int64_t head_floats() const { return key_dim * round_up(value_dim, band_columns); }
  constexpr int64_t input_rows() const { return taps - 1 + max_tentative_tokens; }
  // Without the journal.
  constexpr int64_t state_bytes() const {
    return 4 * ((value_heads * head_floats()) + ((taps - 1) * channels()));
  }
  constexpr int64_t slot_bytes() const {
    const int64_t journal_floats = max_tentative_tokens * (channels() + (2 * value_heads));
    return round_up(state_bytes() + (4 * journal_floats), 256);
  }
};

// One layer's slots, one after another. A slot may hold anything until it is written.
struct StateSlots {
  StateShape shape;
  std::byte* data = nullptr;
};

constexpr int64_t max_taps = 16;
constexpr int32_t no_slot = -1;

// The slots of a Run. Within a step, a slot that one run writes is of no use to another.
struct StateRun {
  // The state ahead of the run's first token. None: a sequence's start.
  int32_t source = no_slot;
  // Gets the state after its last token. It may be the source.
  int32_t target = 0;
  // A third slot, or none. It gets the state after `saved_after` tokens, from one to all.
  int32_t saved = no_slot;
  int32_t saved_after = 0;
  // So many tokens of the source's journal come before the run's.
  int32_t replayed = 0;
  // So many of the last of those and the run's go into the target's journal. None of them is saved,
  // and unless the target is the source, one token at least is not among them.
  int32_t tentative = 0;
  bool operator==(const StateRun&) const = default;
};

// Gated DeltaNet. The queries, keys and values pass a causal convolution and the activation, and
// each head of the first two is scaled to length one. Then for each value head, token by token:
//
//   S *= exp(-exp(log_rate) * softplus(step + step_bias))
//   S += key (x) sigmoid(strength) * (value - key . S)
//   output = norm(query . S / sqrt(key_dim)) * gate_activation(gate)
struct DeltaRule {
  static constexpr const char* name = "delta rule";
  // [tokens, channels + value_heads * value_dim]: queries, keys, values, gates.
  Tensor inputs;
  Tensor controls;  // [tokens, 2 * value_heads]: strengths, then steps
  Tensor filters;   // [taps, channels], the last row for the token itself
  Activation activation = Activation::none;
  Activation gate_activation = Activation::silu;  // a GPU has no other
  Tensor log_rates;                               // [1, value_heads]
  Tensor step_biases;                             // [1, value_heads]
  // As in Attention, but from value heads to key heads.
  int64_t group_size = 1;
  int64_t group_offset = 0;
  Norm norm;          // rms, over value_dim
  Tensor runs;        // as in Batch
  Tensor state_runs;  // dense i32 [runs, 6]: a StateRun in each row
  StateSlots states;
  Tensor output;  // f32 or bf16 [tokens, value_heads * value_dim]
};

// Training takes DeltaRule in parts, on whole sequences that lie end to end. First, the convolution
// and its activation.
struct Convolve {
  static constexpr const char* name = "convolution";
  Tensor input;    // narrow [tokens, channels]
  Tensor filters;  // narrow [channels, taps], the last column for the token itself
  Activation activation = Activation::none;
  Tensor bounds;  // as in SelfAttention
  Tensor output;  // narrow
  // How many tokens apart the taps are. A GPU has only 1.
  int64_t dilation = 1;
};

struct ConvolveGradient {
  static constexpr const char* name = "convolution gradient";
  Convolve forward;  // its output is not read
  Tensor output_gradient;
  Tensor input_gradient;
  // Or none. In f64 it is on the grid of device/grid.h, with a term for each sequence and each
  // remainder of its positions by the dilation.
  Tensor filter_gradient;
  bool accumulate_filters = false;
};

// Then the recurrence, up to the norm: output = query . S / sqrt(key_dim).
struct DeltaScan {
  static constexpr const char* name = "delta scan";
  StateShape shape;
  // Narrow, and as in DeltaRule.
  Tensor channels;
  Tensor controls;
  Tensor log_rates;
  Tensor step_biases;
  Tensor bounds;  // as in SelfAttention
  int64_t longest_sequence = 0;
  Tensor output;  // narrow [tokens, value_heads * value_dim]
  Tensor errors;  // like the output, but f32: value - key . S
};

struct DeltaScanGradient {
  static constexpr const char* name = "delta scan gradient";
  DeltaScan forward;  // after it has run
  Tensor output_gradient;
  // Narrow, and replaced.
  Tensor channel_gradient;
  Tensor control_gradient;
  // [tokens, 2 * value_heads]: each token's part in the gradients of the log rates, then of the
  // step biases.
  Tensor rate_gradients;
};

}  // namespace shardlm
