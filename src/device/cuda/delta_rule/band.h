// The recurrence of DeltaRule on a band of 32 value columns, which a block keeps in its registers.
//
// Columns never meet. A warp has eight of them, and its lane 4p + c has columns 2c and 2c + 1 of
// the rows p, p + 8, p + 16 and so on. A token's arithmetic is the same wherever its run starts.
#pragma once

#include "device/cuda/activation/functions.h"
#include "device/ops/delta_rule.h"

namespace shardlm::gpu {

// What the recurrence reads, with a row for each token. A row has a vector of `width` for each
// query, key and value head, padded with zeros, and then a Quad of controls for each value head.
template <int width>
struct ScanInputs {
  float* data;
  int key_heads;
  int value_heads;

  constexpr int vectors() const { return (2 * key_heads) + value_heads; }
  constexpr int64_t row_floats() const { return (vectors() * width) + (4 * value_heads); }

  GPU_FUNCTION float* vector(int row, int index) const {
    return data + (row * row_floats()) + (index * width);
  }
  GPU_FUNCTION float* controls(int row, int head) const {
    return vector(row, vectors()) + (4 * head);
  }

  // Where in each 32 elements of a query or a key this lane's goes, so that a lane of the
  // recurrence finds those of four of its rows side by side.
  static GPU_FUNCTION int key_place() { return (lane_index() % 8 * 4) + (lane_index() / 8); }
};

GPU_FUNCTION float softplus(float x) {
  return fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x)));
}

// The part of the matrix that outlasts the token, and then the token's strength. The step has its
// bias.
GPU_FUNCTION Quad controls_of(float strength, float step, float log_rate) {
  return {{expf(-expf(log_rate) * softplus(step)), sigmoid(strength), 0, 0}};
}

template <int width>
class Band {
 public:
  static constexpr int columns = StateShape::band_columns;
  static constexpr int warp_columns = 8;
  static constexpr int threads = columns / warp_columns * warp_lanes;
  // Shared memory has two batches of tokens: one in use, and one on its way.
  static constexpr int batch_tokens = 16;
  static constexpr int token_floats = (2 * width) + columns + 4;
  static constexpr int64_t shared_bytes = sizeof(float) * 2 * batch_tokens * token_floats;

  using Two = Vector<float, 2>;

  GPU_FUNCTION Band(const ScanInputs<width>& inputs, int key_dim, int key_head, int head, int band)
      : inputs_(inputs), key_dim_(key_dim), key_head_(key_head), head_(head), band_(band) {}

  // The first of this lane's two, within the band.
  static GPU_FUNCTION int own_column() {
    return (warp_index() * warp_columns) + (lane_index() % 4 * 2);
  }

  // In memory, a head's matrix has each warp's columns together, row by row.
  GPU_FUNCTION void fetch_ahead(const float* matrix) const {
    if (lane_index() == 0) {
      prefetch(matrix + warp_offset(), key_dim_ * warp_columns * int{sizeof(float)});
    }
  }

  GPU_FUNCTION void read(const float* matrix) {
    const Two* source = reinterpret_cast<const Two*>(matrix + warp_offset()) + lane_index();
    GPU_UNROLL
    for (int row = 0; row < own_rows; ++row) {
      if (has_row(row)) state_[row] = source[row * warp_lanes];
    }
  }

  GPU_FUNCTION void write(float* matrix) const {
    Two* target = reinterpret_cast<Two*>(matrix + warp_offset()) + lane_index();
    GPU_UNROLL
    for (int row = 0; row < own_rows; ++row) {
      if (has_row(row)) target[row * warp_lanes] = state_[row];
    }
  }

  // Takes in those rows of the inputs, and calls `emit` with each row and this lane's outputs.
  template <class Emit>
  GPU_FUNCTION void advance(int first, int end, const Emit& emit) {
    if (first >= end) return;
    request(first, end, 0);
    GPU_NO_UNROLL
    for (int turn = 0; first < end; first += batch_tokens, turn ^= 1) {
      finish_copies();
      sync_block();
      request(first + batch_tokens, end, turn ^ 1);
      const float* token = batch(turn);
      int row = first;
      // Four together, so that one token's last sums overlap the next one's first.
      GPU_NO_UNROLL
      for (; row + 4 <= std::min(first + batch_tokens, end); row += 4, token += 4 * token_floats) {
        std::array<Two, 4> outputs;
        GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          outputs[index] = take(token + (index * token_floats));
        }
        GPU_UNROLL
        for (int index = 0; index < 4; ++index) {
          emit(row + index, outputs[index]);
        }
      }
      GPU_NO_UNROLL
      for (; row < std::min(first + batch_tokens, end); ++row, token += token_floats) {
        emit(row, take(token));
      }
    }
    sync_block();
  }

 private:
  static constexpr int parts = 8;
  static constexpr int own_rows = width / parts;

  static GPU_FUNCTION int part() { return lane_index() / 4; }
  static GPU_FUNCTION float* batch(int turn) {
    return static_cast<float*>(shared_memory()) + (turn * batch_tokens * token_floats);
  }

  GPU_FUNCTION bool has_row(int row) const { return (row * parts) + part() < key_dim_; }
  GPU_FUNCTION int warp_offset() const {
    return ((band_ * columns) + (warp_index() * warp_columns)) * key_dim_;
  }

  // A warp copies a token: its query, its key, the band's values and the controls.
  GPU_FUNCTION void request(int first, int end, int turn) const {
    const int own = 4 * lane_index();
    const int count = std::min(int{batch_tokens}, end - first);
    GPU_NO_UNROLL
    for (int token = warp_index(); token < count; token += threads / warp_lanes) {
      const int row = first + token;
      float* target = batch(turn) + (token * token_floats) + own;
      GPU_UNROLL
      for (int index = 0; index < width; index += 4 * warp_lanes) {
        const float* query = inputs_.vector(row, key_head_) + index + own;
        start_copy(target + index, query, true);
        start_copy(target + width + index, query + (inputs_.key_heads * width), true);
      }
      const float* values = inputs_.vector(row, (2 * inputs_.key_heads) + head_);
      if (own <= columns) {
        start_copy(target + (2 * width),
                   own < columns ? values + (band_ * columns) + own : inputs_.controls(row, head_),
                   true);
      }
    }
  }

  static GPU_FUNCTION std::array<Quad, own_rows / 4> own_elements(const float* vector) {
    std::array<Quad, own_rows / 4> elements;
    GPU_UNROLL
    for (int quad = 0; quad < own_rows / 4; ++quad) {
      elements[quad] = load_quad(vector + (quad * warp_lanes) + (4 * part()));
    }
    return elements;
  }

  // vector . S, for this lane's columns.
  GPU_FUNCTION Two times_state(const std::array<Quad, own_rows / 4>& vector) const {
    Two totals;
    GPU_UNROLL
    for (int column = 0; column < 2; ++column) {
      Two sums{};
      GPU_UNROLL
      for (int row = 0; row < own_rows; ++row) {
        sums[row % 2] = fmaf(vector[row / 4][row % 4], state_[row][column], sums[row % 2]);
      }
      totals[column] = sums[0] + sums[1];
    }
    GPU_UNROLL
    for (int mask = 4; mask < warp_lanes; mask *= 2) {
      totals = {
          {totals[0] + shuffle_xor(totals[0], mask), totals[1] + shuffle_xor(totals[1], mask)}};
    }
    return totals;
  }

  // Every fused multiply-add is spelled out, so that each copy of this code rounds alike.
  GPU_FUNCTION Two take(const float* token) {
    const auto key = own_elements(token + width);
    const Two values = *reinterpret_cast<const Two*>(token + (2 * width) + own_column());
    const Two controls = *reinterpret_cast<const Two*>(token + (2 * width) + columns);
    const float kept = controls[0];
    const Two recalled = times_state(key);
    GPU_UNROLL
    for (int column = 0; column < 2; ++column) {
      const float change = fmaf(-kept, recalled[column], values[column]) * controls[1];
      GPU_UNROLL
      for (int row = 0; row < own_rows; ++row) {
        state_[row][column] = fmaf(key[row / 4][row % 4], change, state_[row][column] * kept);
      }
    }
    return times_state(own_elements(token));
  }

  const ScanInputs<width>& inputs_;
  int key_dim_;
  int key_head_;
  int head_;
  int band_;
  std::array<Two, own_rows> state_{};
};

}  // namespace shardlm::gpu
