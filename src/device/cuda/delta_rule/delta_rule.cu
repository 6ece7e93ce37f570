// DeltaRule in three kernels, of which only the second goes token by token: the convolution, the
// recurrence, and the norm with its gate.
#include "device/cuda/delta_rule/recurrence.h"
#include "device/cuda/delta_rule/sequence.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

// A warp for each vector of each row. A block's warps take adjacent rows, whose inputs overlap.
template <int width>
struct DeltaInputsKernel {
  static constexpr int warps = 8;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 2;

  DeltaRule job;
  ScanRows<width> target;

  GPU_FUNCTION void operator()() const {
    let_next_kernel_start();
    const int row = (block_index().x * warps) + warp_index();
    const auto sequence = RecurrentSequence::at_row(job, row);
    const int token = row - sequence.first_row;
    if (token < -sequence.slots.replayed || token >= sequence.run.tokens) return;
    wait_for_earlier_kernels();

    const StateShape& shape = job.states.shape;
    const int vector = block_index().y;
    const int head = vector - (2 * target.key_heads);
    const bool is_value = head >= 0;
    const int64_t first_channel =
        is_value ? (2 * shape.key_heads * shape.key_dim) + (head * shape.value_dim)
                 : vector * shape.key_dim;
    const Elements elements =
        convolve(sequence, token, first_channel,
                 static_cast<int>(is_value ? shape.value_dim : shape.key_dim));
    if (is_value && lane_index() == 0) {
      const float* controls = sequence.controls(token) + head;
      const float step = controls[shape.value_heads] + row_of<float>(job.step_biases, 0)[head];
      store(target.controls(row, head),
            controls_of(controls[0], step, row_of<float>(job.log_rates, 0)[head]));
    }
    const float factor =
        is_value ? 1.0F : length_factor(elements, vector < target.key_heads, shape.key_dim);
    float* own =
        target.vector(row, vector) + (is_value ? lane_index() : BandShape::place_of_lane());
    GPU_UNROLL
    for (int index = 0; index < own_elements; ++index) {
      own[index * warp_lanes] = elements[index] * factor;
    }
  }

 private:
  static constexpr int own_elements = width / warp_lanes;
  using Elements = WarpVector<width>;

  static GPU_FUNCTION Elements read(const float* row, int64_t first, int count) {
    Elements elements{};
    GPU_UNROLL
    for (int index = 0; index < own_elements; ++index) {
      const int element = (index * warp_lanes) + lane_index();
      if (element < count) elements[index] = row[first + element];
    }
    return elements;
  }

  GPU_FUNCTION Elements convolve(const RecurrentSequence& sequence, int token, int64_t first,
                                 int count) const {
    // So many taps' loads are in flight at once.
    constexpr int together = 4;
    const auto taps = static_cast<int>(job.filters.rows);
    Elements sums{};
    GPU_NO_UNROLL
    for (int first_tap = 0; first_tap < taps; first_tap += together) {
      std::array<Elements, together> inputs;
      std::array<Elements, together> filters;
      GPU_UNROLL
      for (int index = 0; index < together; ++index) {
        const int tap = std::min(first_tap + index, taps - 1);
        const float* input = sequence.input(token - (taps - 1) + tap);
        const int present = input != nullptr && first_tap + index < taps ? count : 0;
        inputs[index] = read(input, first, present);
        filters[index] = read(row_of<float>(job.filters, tap), first, present);
      }
      GPU_UNROLL
      for (int index = 0; index < together * own_elements; ++index) {
        const int tap = index / own_elements;
        const int element = index % own_elements;
        sums[element] = fmaf(inputs[tap][element], filters[tap][element], sums[element]);
      }
    }
    GPU_UNROLL
    for (float& sum : sums) {
      sum = activate(job.activation, sum).value;
    }
    return sums;
  }
};

// The grid's y is the run. Its first blocks take a band of a head each. The others update the
// slots' latest inputs, which nothing reads any more.
template <int width>
struct DeltaRecurrenceKernel {
  static constexpr int max_threads = BandShape::threads;
  static constexpr int min_resident_blocks = width == 128 ? 4 : 2;

  DeltaRule job;
  ScanRows<width> inputs;
  int bands;
  Tensor outputs;  // [tokens, value_heads * width]

  GPU_FUNCTION void operator()() const {
    let_next_kernel_start();
    const RecurrentSequence sequence(job, block_index().y);
    const int past_bands = block_index().x - (inputs.value_heads * bands);
    if (past_bands < 0) {
      advance(sequence, block_index().x / bands, block_index().x % bands);
    } else {
      wait_for_earlier_kernels();
      sequence.remember((past_bands * max_threads) + thread_index());
    }
  }

 private:
  GPU_FUNCTION void advance(const RecurrentSequence& sequence, int head, int index) const {
    const StateRun& slots = sequence.slots;
    const int key_head =
        (static_cast<int>(job.group_offset) + head) / static_cast<int>(job.group_size);
    const auto rows = static_cast<int>(job.states.shape.key_dim);
    const int first_column = index * BandShape::columns;
    const auto band_in = [&](int32_t slot) {
      return sequence.matrix(slot, head) + (first_column * rows);
    };
    Band<width> band;
    if (slots.source != no_slot) Band<width>::fetch_ahead(band_in(slots.source), rows);
    wait_for_earlier_kernels();
    if (slots.source != no_slot) band.read(band_in(slots.source), rows);

    const auto sweep = delta_sweep(inputs, sequence.first_row, key_head, head, first_column);
    const auto take = [&](const typename DeltaSweep<width>::Token& token) {
      return apply_delta_rule(band, token).outputs;
    };
    float* first_output = row_of<float>(outputs, sequence.run.first_token) + (head * width) +
                          first_column + BandShape::own_column();
    const auto emit = [&](int token, const Two& values) {
      if (token >= 0) *reinterpret_cast<Two*>(first_output + (token * outputs.stride)) = values;
    };
    // Up to the saved state, up to the target's, and then the tentative tokens.
    int done = -slots.replayed;
    GPU_NO_UNROLL
    for (int leg = slots.saved == no_slot ? 1 : 0; leg < 3; ++leg) {
      int stop = leg == 0 ? slots.saved_after : sequence.settled();
      if (leg == 2) stop = sequence.run.tokens;
      sweep.run(done, stop, take, emit);
      if (leg < 2) band.write(band_in(leg == 0 ? slots.saved : slots.target), rows);
      done = stop;
    }
  }
};

// A warp for each head of each token.
template <int width>
struct DeltaOutputKernel : Elementwise {
  DeltaRule job;
  Tensor outputs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const StateShape& shape = job.states.shape;
    const auto [token, thread] = place(shape.value_heads * warp_lanes);
    const int head = thread / warp_lanes;
    if (head >= shape.value_heads) return;
    const int64_t first = head * shape.value_dim;
    const float* gates = row_of<float>(job.inputs, token) + shape.channels() + first;
    std::array<float, width / warp_lanes> values{};
    float squares = 0;
    GPU_UNROLL
    for (int index = 0; index < width / warp_lanes; ++index) {
      const int column = (index * warp_lanes) + lane_index();
      const bool is_inside = column < shape.value_dim;
      const float value = is_inside ? row_of<float>(outputs, token)[(head * width) + column] : 0.0F;
      const float weight = is_inside ? row_of<float>(job.norm.weight, 0)[column] : 0.0F;
      const float gate = is_inside ? gates[column] : 0.0F;
      squares += value * value;
      values[index] = value * weight * gate * sigmoid(gate);
    }
    const float scale =
        inverse_root((warp_sum(squares) / static_cast<float>(shape.value_dim)) + job.norm.epsilon);
    GPU_UNROLL
    for (int index = 0; index < width / warp_lanes; ++index) {
      const int column = (index * warp_lanes) + lane_index();
      if (column < shape.value_dim) store(job.output, token, first + column, values[index] * scale);
    }
  }
};

template <int width>
void enqueue_delta_rule(Workspace& workspace, const DeltaRule& job) {
  const StateShape& shape = job.states.shape;
  const int64_t rows = RecurrentSequence::scratch_rows(job);
  ScanRows<width> inputs{nullptr, static_cast<int>(shape.key_heads),
                         static_cast<int>(shape.value_heads)};
  Tensor outputs = Tensor::dense(nullptr, DType::f32, job.output.rows, shape.value_heads * width);
  const int64_t output_bytes = outputs.rows * outputs.row_bytes();
  outputs.data = workspace.scratch(output_bytes + (rows * inputs.row_floats() * sizeof(float)));
  inputs.data = reinterpret_cast<float*>(outputs.data + output_bytes);

  Stream& stream = workspace.stream();
  using Inputs = DeltaInputsKernel<width>;
  launch(
      stream,
      {.x = divide_up(rows, Inputs::warps), .y = inputs.vectors(), .threads = Inputs::max_threads},
      Inputs{job, inputs});
  const int64_t bands = divide_up(shape.value_dim, BandShape::columns);
  const int64_t remembering =
      divide_up(RecurrentSequence::remembered_columns(shape), BandShape::threads);
  launch(stream,
         {.x = (shape.value_heads * bands) + remembering,
          .y = job.runs.rows,
          .threads = BandShape::threads,
          .shared_bytes = DeltaSweep<width>::shared_bytes},
         DeltaRecurrenceKernel<width>{job, inputs, static_cast<int>(bands), outputs});
  launch(stream, Elementwise::grid(outputs.rows, shape.value_heads * warp_lanes),
         DeltaOutputKernel<width>{{}, job, outputs});
}

void enqueue(Workspace& workspace, const DeltaRule& kernel) {
  if (kernel.output.empty()) return;
  with_width_for(kernel.states.shape,
                 [&](auto width) { enqueue_delta_rule<width()>(workspace, kernel); });
}

}  // namespace shardlm::gpu
