// Readies a Linear's input: normalized, in the weights' type, aligned, and padded with zeros.
#pragma once

#include "device/cuda/common.h"
#include "device/cuda/team.h"
#include "device/ops/matmul.h"

namespace shardlm::gpu {

// An aligned f32 input whose rows are short enough for a team to hold in its registers.
struct HeldInput {
  static constexpr int thread_quads = 4;

  Tensor input;
  Norm norm;
  float inverse_columns;

  static HeldInput of(const Linear& linear) {
    return {linear.input, linear.norm, 1.0F / static_cast<float>(linear.input.columns)};
  }

  static bool fits(const Linear& linear, int team_threads) {
    const Tensor& input = linear.input;
    return input.dtype == DType::f32 && input.columns <= 4 * thread_quads * team_threads &&
           input.columns == linear.weights.shape.padded_columns() && holds_quads(input) &&
           holds_quads(linear.norm.weight) && holds_quads(linear.norm.bias);
  }

  GPU_FUNCTION void prefetch_weight() const {
    if (norm.kind != NormKind::none) {
      prefetch(norm.weight.data, static_cast<int>(input.columns * sizeof(float)));
    }
  }

  // A team whose token is past the last writes nothing.
  template <class Element>
  GPU_FUNCTION void write_row(Team team, int token, Element* target) const {
    const int columns = token < input.rows ? static_cast<int>(input.columns) : 0;
    Quads values = read(team, row_of<float>(input, columns > 0 ? token : 0), columns);
    if (norm.kind != NormKind::none) normalize(team, values, columns);
    GPU_UNROLL
    for (int quad = 0; quad < thread_quads; ++quad) {
      const int column = column_of(team, quad);
      if (column < columns) store(target + column, values[quad]);
    }
  }

 private:
  using Quads = std::array<Quad, thread_quads>;
  static constexpr int thread_values = 4 * thread_quads;

  static GPU_FUNCTION int column_of(Team team, int quad) {
    return 4 * (team.member() + (quad * team.threads));
  }

  static GPU_FUNCTION Quads read(Team team, const float* row, int columns) {
    Quads values{};
    GPU_UNROLL
    for (int quad = 0; quad < thread_quads; ++quad) {
      const int column = column_of(team, quad);
      if (column < columns) values[quad] = load_quad(row + column);
    }
    return values;
  }

  GPU_FUNCTION void center(Team team, Quads& values, int columns) const {
    float sum = 0;
    GPU_UNROLL
    for (int index = 0; index < thread_values; ++index) {
      sum += values[index / 4][index % 4];
    }
    const float mean = team.sum(sum, 0) * inverse_columns;
    GPU_UNROLL
    for (int index = 0; index < thread_values; ++index) {
      if (column_of(team, index / 4) < columns) values[index / 4][index % 4] -= mean;
    }
  }

  GPU_FUNCTION void normalize(Team team, Quads& values, int columns) const {
    const Quads weights = read(team, row_of<float>(norm.weight, 0), columns);
    if (norm.kind == NormKind::layer) center(team, values, columns);
    float squares = 0;
    GPU_UNROLL
    for (int index = 0; index < thread_values; ++index) {
      squares += values[index / 4][index % 4] * values[index / 4][index % 4];
    }
    const float scale = inverse_root((team.sum(squares, 1) * inverse_columns) + norm.epsilon);
    GPU_UNROLL
    for (int index = 0; index < thread_values; ++index) {
      values[index / 4][index % 4] *= scale * weights[index / 4][index % 4];
    }
    if (norm.bias.data == nullptr) return;
    const Quads biases = read(team, row_of<float>(norm.bias, 0), columns);
    GPU_UNROLL
    for (int index = 0; index < thread_values; ++index) {
      values[index / 4][index % 4] += biases[index / 4][index % 4];
    }
  }
};

// A block for each token.
template <class Element>
struct HeldNormKernel {
  static constexpr int max_threads = 1024;
  static constexpr int min_resident_blocks = 1;

  HeldInput source;
  Tensor target;

  GPU_FUNCTION void operator()() const {
    const int token = block_index().x;
    if (token == 0 && thread_index() == 0) source.prefetch_weight();
    begin_kernel();
    source.write_row(Team{block_threads()}, token, row_of<Element>(target, token));
  }
};

// A block for each token, of any input.
struct PlainNormKernel {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 1;

  Tensor input;
  Norm norm;
  Tensor target;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int token = block_index().x;
    const bool is_normed = norm.kind != NormKind::none;
    const float mean = norm.kind == NormKind::layer ? moment(false, 0) : 0.0F;
    const float scale = is_normed ? inverse_root(moment(true, mean) + norm.epsilon) : 1.0F;
    for (int column = thread_index(); column < target.columns; column += max_threads) {
      float value = 0;
      if (column < input.columns) {
        value = (load(input, token, column) - mean) * scale;
        if (is_normed) value *= row_of<float>(norm.weight, 0)[column];
        if (is_normed && norm.bias.data != nullptr) value += row_of<float>(norm.bias, 0)[column];
      }
      store(target, token, column, value);
    }
  }

 private:
  // The row's mean of (x - center), or of its square.
  GPU_FUNCTION float moment(bool squared, float center) const {
    float sum = 0;
    for (int column = thread_index(); column < input.columns; column += max_threads) {
      const float offset = load(input, block_index().x, column) - center;
      sum += squared ? offset * offset : offset;
    }
    return Team{max_threads}.sum(sum, squared ? 1 : 0) / static_cast<float>(input.columns);
  }
};

}  // namespace shardlm::gpu
