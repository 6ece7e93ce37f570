// The delta rule itself and the form of its inputs, which inference and training share. Heads are
// padded with zeros to a `width` of 128 or 256.
#pragma once

#include <type_traits>

#include "base/error.h"
#include "device/cuda/activation/functions.h"
#include "device/cuda/delta_rule/sweep.h"

namespace shardlm::gpu {

// Calls `visit` with the width as a constant.
template <class Visit>
void with_width_for(const StateShape& shape, const Visit& visit) {
  const int64_t widest = std::max(shape.key_dim, shape.value_dim);
  invariant(widest <= max_delta_dim, "a head is at most max_delta_dim wide");
  if (widest <= 128) {
    visit(std::integral_constant<int, 128>{});
  } else {
    visit(std::integral_constant<int, max_delta_dim>{});
  }
}

// Scratch memory with a row for each token. A row has the queries, the keys, some vectors for each
// value head, and then a Quad of controls for each.
template <int width>
struct ScanRows {
  float* data;
  int key_heads;
  int value_heads;
  int head_vectors = 1;

  constexpr int vectors() const { return (2 * key_heads) + (head_vectors * value_heads); }
  constexpr int64_t row_floats() const { return (vectors() * width) + (4 * value_heads); }

  GPU_FUNCTION float* vector(int row, int index) const {
    return data + (row * row_floats()) + (index * width);
  }
  GPU_FUNCTION float* query(int row, int key_head) const { return vector(row, key_head); }
  GPU_FUNCTION float* key(int row, int key_head) const { return vector(row, key_heads + key_head); }
  GPU_FUNCTION float* of_head(int row, int head, int which = 0) const {
    return vector(row, (2 * key_heads) + (head * head_vectors) + which);
  }
  GPU_FUNCTION float* controls(int row, int head) const {
    return vector(row, vectors()) + (4 * head);
  }
};

// A vector in a warp's registers. A lane has every 32nd element.
template <int width>
using WarpVector = std::array<float, width / warp_lanes>;

template <size_t size>
GPU_FUNCTION float warp_dot(const std::array<float, size>& left,
                            const std::array<float, size>& right) {
  float sum = 0;
  GPU_UNROLL
  for (size_t index = 0; index < size; ++index) {
    sum = fmaf(left[index], right[index], sum);
  }
  return warp_sum(sum);
}

// What gives a key the length one, and a query the length 1 / sqrt(key_dim).
template <size_t size>
GPU_FUNCTION float length_factor(const std::array<float, size>& vector, bool is_query,
                                 int64_t key_dim) {
  const float times = is_query ? static_cast<float>(key_dim) : 1.0F;
  return inverse_root((warp_dot(vector, vector) + 1e-6F) * times);
}

// Of the part of the matrix that outlasts a token. The step has its bias.
GPU_FUNCTION float log_kept(float step, float log_rate) {
  return -expf(log_rate) * (fmaxf(step, 0.0F) + log1pf(expf(-fabsf(step))));
}

// As a Sweep reads them.
GPU_FUNCTION Quad controls_of(float strength, float step, float log_rate) {
  return {{expf(log_kept(step, log_rate)), sigmoid(strength), 0, 0}};
}

// Down it has the query and the key, and across the values.
template <int width>
using DeltaSweep = Sweep<width, 2, 1>;

template <int width>
GPU_FUNCTION DeltaSweep<width> delta_sweep(const ScanRows<width>& rows, int row, int key_head,
                                           int head, int first_column) {
  return {{rows.query(row, key_head), rows.key(row, key_head)},
          {rows.of_head(row, head) + first_column},
          rows.controls(row, head),
          rows.row_floats()};
}

struct DeltaResult {
  Two outputs;
  Two errors;
};

template <int width>
GPU_FUNCTION DeltaResult apply_delta_rule(Band<width>& state,
                                          const typename DeltaSweep<width>::Token& token) {
  const auto key = token.down(1);
  const Two values = token.across(0);
  const Two recalled = state.times(key);
  const Two errors{
      {fmaf(-token.kept(), recalled[0], values[0]), fmaf(-token.kept(), recalled[1], values[1])}};
  state.update(token.kept(), key, {{errors[0] * token.strength(), errors[1] * token.strength()}});
  return {state.times(token.down(0)), errors};
}

}  // namespace shardlm::gpu
