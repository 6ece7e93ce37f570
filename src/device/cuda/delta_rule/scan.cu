// DeltaScan and its gradient. No state is kept for any token: the gradient takes three more sweeps,
// as on a CPU, whose delta_rule/sweeps-inl.h has the equations.
#include "device/cuda/delta_rule/recurrence.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

// What a row of the gradient's scratch memory has for each value head.
enum HeadVector : int {
  output_gradients,
  changes,
  value_gradients,
  query_gradients,
  // The keys' gradients, by way of what a token writes and of what it recalls.
  written_key_gradients,
  recalled_key_gradients,
  head_vector_count,
};

// Some consecutive key heads and their value heads, which count from 0 in `rows`.
template <int width>
struct ScanPart {
  static constexpr int own_elements = width / warp_lanes;
  using Elements = WarpVector<width>;

  // With no output gradient, it is the forward pass.
  DeltaScanGradient job;
  ScanRows<width> rows;
  int first_key_head;

  constexpr const DeltaScan& scan() const { return job.forward; }
  constexpr const StateShape& shape() const { return job.forward.shape; }
  constexpr int group_size() const { return rows.value_heads / rows.key_heads; }
  constexpr int among_all(int head) const { return (first_key_head * group_size()) + head; }

  constexpr int64_t query_channel(int key_head) const {
    return (first_key_head + key_head) * shape().key_dim;
  }
  constexpr int64_t key_channel(int key_head) const {
    return query_channel(key_head) + (shape().key_heads * shape().key_dim);
  }
  constexpr int64_t value_column(int head) const { return among_all(head) * shape().value_dim; }
  constexpr int64_t value_channel(int head) const {
    return (2 * shape().key_heads * shape().key_dim) + value_column(head);
  }

  GPU_FUNCTION float step(int token, int head) const {
    return load(scan().controls, token, shape().value_heads + among_all(head)) +
           load(scan().step_biases, 0, among_all(head));
  }
  GPU_FUNCTION float log_rate(int head) const { return load(scan().log_rates, 0, among_all(head)); }

  GPU_FUNCTION Range sequence(int index) const {
    const int32_t* bounds = row_of<int32_t>(scan().bounds, 0) + index;
    return {bounds[0], bounds[1]};
  }

  static GPU_FUNCTION Elements read(const Tensor& tensor, int token, int64_t first, int64_t count) {
    Elements elements{};
    GPU_UNROLL
    for (int index = 0; index < own_elements; ++index) {
      const int element = (index * warp_lanes) + lane_index();
      if (element < count) elements[index] = load(tensor, token, first + element);
    }
    return elements;
  }

  static GPU_FUNCTION void write(const Tensor& tensor, int token, int64_t first, int64_t count,
                                 const Elements& elements, float factor = 1) {
    GPU_UNROLL
    for (int index = 0; index < own_elements; ++index) {
      const int element = (index * warp_lanes) + lane_index();
      if (element < count) store(tensor, token, first + element, elements[index] * factor);
    }
  }

  // These two are for the scratch memory.
  static GPU_FUNCTION Elements read(float* vector, int64_t count) {
    return read({reinterpret_cast<std::byte*>(vector)}, 0, 0, count);
  }

  static GPU_FUNCTION void write(float* vector, const Elements& elements, float factor = 1) {
    write({reinterpret_cast<std::byte*>(vector)}, 0, 0, width, elements, factor);
  }
};

// A warp for each key head of each token.
template <int width>
struct ScanInputsKernel : ScanPart<width>, Elementwise {
  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ScanPart<width>& part = *this;
    const auto [token, thread] = place(part.rows.key_heads * warp_lanes);
    const int key_head = thread / warp_lanes;
    if (key_head >= part.rows.key_heads) return;
    const int64_t key_dim = part.shape().key_dim;
    const auto query =
        part.read(part.scan().channels, token, part.query_channel(key_head), key_dim);
    const auto key = part.read(part.scan().channels, token, part.key_channel(key_head), key_dim);
    part.write(part.rows.query(token, key_head), query, length_factor(query, true, key_dim));
    part.write(part.rows.key(token, key_head), key, length_factor(key, false, key_dim));
    for (int member = 0; member < part.group_size(); ++member) {
      prepare_head(token, (key_head * part.group_size()) + member);
    }
  }

 private:
  GPU_FUNCTION void prepare_head(int token, int head) const {
    const ScanPart<width>& part = *this;
    const int64_t count = part.shape().value_dim;
    const Quad controls = controls_of(load(part.scan().controls, token, part.among_all(head)),
                                      part.step(token, head), part.log_rate(head));
    if (lane_index() == 0) store(part.rows.controls(token, head), controls);
    if (part.job.output_gradient.data == nullptr) {
      part.write(part.rows.of_head(token, head),
                 part.read(part.scan().channels, token, part.value_channel(head), count));
      return;
    }
    const int64_t first = part.value_column(head);
    part.write(part.rows.of_head(token, head, output_gradients),
               part.read(part.job.output_gradient, token, first, count));
    part.write(part.rows.of_head(token, head, changes),
               part.read(part.scan().errors, token, first, count), controls[1]);
    // Its sweep leaves out the bands that are all padding.
    part.write(part.rows.of_head(token, head, value_gradients), {});
  }
};

enum class ScanPass { outputs, values, written_keys, readers };

// A block for each band of each value head of each sequence.
template <int width, ScanPass pass>
struct ScanSweepKernel : ScanPart<width> {
  static constexpr int max_threads = BandShape::threads;
  static constexpr int min_resident_blocks = width == 128 ? 3 : 1;

  // The last two passes have the matrix transposed.
  static constexpr bool has_keys_across = pass >= ScanPass::written_keys;
  static constexpr bool goes_back = pass == ScanPass::values || pass == ScanPass::written_keys;
  using Tokens = Sweep<width, has_keys_across ? 3 : 2, pass == ScanPass::written_keys ? 2 : 1>;
  using Token = typename Tokens::Token;

  constexpr int bands() const {
    const int64_t columns = has_keys_across ? this->shape().key_dim : this->shape().value_dim;
    return static_cast<int>(divide_up(columns, BandShape::columns));
  }

  Grid grid() const {
    return {.x = (this->scan().bounds.columns - 1) * this->rows.value_heads * bands(),
            .threads = max_threads,
            .shared_bytes = Tokens::shared_bytes};
  }

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ScanRows<width>& rows = this->rows;
    const int head = block_index().x / bands() % rows.value_heads;
    const Range sequence = this->sequence(block_index().x / bands() / rows.value_heads);
    const int first_column = block_index().x % bands() * BandShape::columns;
    const auto start = static_cast<int>(goes_back ? sequence.end - 1 : sequence.begin);
    Band<width> band;
    float kept_by_next = 0;
    tokens_from(start, head, first_column)
        .run(
            0, static_cast<int>(sequence.size()),
            [&](const Token& token) { return take(band, token, kept_by_next); },
            [&](int index, const auto& result) {
              emit(goes_back ? start - index : start + index, head,
                   first_column + BandShape::own_column(), result);
            });
  }

 private:
  GPU_FUNCTION Tokens tokens_from(int row, int head, int first_column) const {
    const ScanRows<width>& rows = this->rows;
    const int key_head = head / this->group_size();
    Tokens tokens{};
    if constexpr (has_keys_across) {
      tokens.down = {rows.of_head(row, head, output_gradients), rows.of_head(row, head, changes),
                     rows.of_head(row, head, value_gradients)};
      tokens.across[0] = rows.key(row, key_head) + first_column;
      if constexpr (goes_back) tokens.across[1] = rows.query(row, key_head) + first_column;
      tokens.controls = rows.controls(row, head);
    } else {
      tokens = delta_sweep(rows, row, key_head, head, first_column);
    }
    tokens.stride = goes_back ? -rows.row_floats() : rows.row_floats();
    return tokens;
  }

  static GPU_FUNCTION Two scaled(const Two& values, float factor) {
    return {{values[0] * factor, values[1] * factor}};
  }

  static GPU_FUNCTION auto take(Band<width>& band, const Token& token, float& kept_by_next) {
    if constexpr (pass == ScanPass::outputs) {
      return apply_delta_rule(band, token);
    } else if constexpr (pass == ScanPass::values) {
      band.update(kept_by_next, token.down(0), token.across(0));
      kept_by_next = token.kept();
      const auto key = token.down(1);
      const Two gradients = scaled(band.times(key), token.strength());
      band.update(1, key, scaled(gradients, -1));
      return gradients;
    } else if constexpr (pass == ScanPass::written_keys) {
      band.update(kept_by_next, token.down(output_gradients), token.across(1));
      kept_by_next = token.kept();
      band.update(1, token.down(value_gradients), scaled(token.across(0), -1));
      return band.times(token.down(changes));
    } else {
      band.update(token.kept(), token.down(changes), token.across(0));
      return std::array{band.times(token.down(output_gradients)),
                        band.times(token.down(value_gradients))};
    }
  }

  template <class Result>
  GPU_FUNCTION void emit(int token, int head, int column, const Result& result) const {
    const auto own = [&](HeadVector which) -> Two& {
      return *reinterpret_cast<Two*>(this->rows.of_head(token, head, which) + column);
    };
    if constexpr (pass == ScanPass::outputs) {
      GPU_UNROLL
      for (int index = 0; index < 2; ++index) {
        if (column + index >= this->shape().value_dim) break;
        const int64_t place = this->value_column(head) + column + index;
        store(this->scan().output, token, place, result.outputs[index]);
        row_of<float>(this->scan().errors, token)[place] = result.errors[index];
      }
    } else if constexpr (pass == ScanPass::readers) {
      own(query_gradients) = result[0];
      own(recalled_key_gradients) = result[1];
    } else {
      own(pass == ScanPass::values ? value_gradients : written_key_gradients) = result;
    }
  }
};

// Where a token's controls have how the gradient of log(kept) differs from the next token's.
constexpr int decay_change = 2;

// The gradients of the channels and the strengths, with a warp for each key head of each token.
template <int width>
struct ScanChannelsKernel : ScanPart<width>, Elementwise {
  using Elements = WarpVector<width>;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ScanPart<width>& part = *this;
    const auto [token, thread] = place(part.rows.key_heads * warp_lanes);
    const int key_head = thread / warp_lanes;
    if (key_head >= part.rows.key_heads) return;
    const int64_t key_dim = part.shape().key_dim;
    const Elements query = part.read(part.rows.query(token, key_head), key_dim);
    const Elements key = part.read(part.rows.key(token, key_head), key_dim);
    Elements query_sums{};
    Elements key_sums{};
    for (int member = 0; member < part.group_size(); ++member) {
      const int head = (key_head * part.group_size()) + member;
      const auto own = [&](HeadVector which) {
        return part.read(part.rows.of_head(token, head, which), key_dim);
      };
      const Elements query_gradient = own(query_gradients);
      add(query_sums, 1, query_gradient);
      add(key_sums, 1, own(written_key_gradients));
      add(key_sums, -1, own(recalled_key_gradients));
      // Those two sweeps meet each matrix on the wrong side of the token's own change.
      add(key_sums, 2 * finish_head(token, head, warp_dot(query_gradient, query)), key);
    }
    undo_scaling(token, part.query_channel(key_head), /*is_query=*/true, query, query_sums);
    undo_scaling(token, part.key_channel(key_head), /*is_query=*/false, key, key_sums);
  }

 private:
  static GPU_FUNCTION void add(Elements& sums, float factor, const Elements& terms) {
    GPU_UNROLL
    for (size_t index = 0; index < sums.size(); ++index) {
      sums[index] = fmaf(factor, terms[index], sums[index]);
    }
  }

  // Returns the values' gradient times the change.
  GPU_FUNCTION float finish_head(int token, int head, float query_part) const {
    const ScanPart<width>& part = *this;
    const int64_t count = part.shape().value_dim;
    const Elements gradient = part.read(part.rows.of_head(token, head, value_gradients), count);
    const float value_part =
        warp_dot(gradient, part.read(part.scan().channels, token, part.value_channel(head), count));
    const float slope =
        warp_dot(gradient, part.read(part.scan().errors, token, part.value_column(head), count));
    part.write(part.job.channel_gradient, token, part.value_channel(head), count, gradient);
    float* controls = part.rows.controls(token, head);
    const float strength = controls[1];
    if (lane_index() == 0) {
      controls[decay_change] = query_part - value_part;
      store(part.job.control_gradient, token, part.among_all(head), slope * (1 - strength));
    }
    return slope * strength;
  }

  GPU_FUNCTION void undo_scaling(int token, int64_t channel, bool is_query, const Elements& scaled,
                                 Elements gradient) const {
    const ScanPart<width>& part = *this;
    const int64_t key_dim = part.shape().key_dim;
    const float factor =
        length_factor(part.read(part.scan().channels, token, channel, key_dim), is_query, key_dim);
    add(gradient, -warp_dot(scaled, gradient) * static_cast<float>(is_query ? key_dim : 1), scaled);
    part.write(part.job.channel_gradient, token, channel, key_dim, gradient, factor);
  }
};

// The gradients of the steps and the rates, with a warp for each value head of each sequence. It
// goes back through the tokens, 32 at a time.
template <int width>
struct ScanDecayKernel : ScanPart<width> {
  static constexpr int max_threads = warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int64_t shared_bytes = warp_lanes * sizeof(Quad);

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const ScanPart<width>& part = *this;
    const int head = block_index().x % part.rows.value_heads;
    const Range sequence = part.sequence(block_index().x / part.rows.value_heads);
    auto* by_lane = static_cast<Quad*>(shared_memory());
    double sum = 0;
    for (auto last = static_cast<int>(sequence.end) - 1; last >= sequence.begin;
         last -= warp_lanes) {
      const int token = last - lane_index();
      // The first token keeps nothing, as there is nothing before it.
      by_lane[lane_index()] =
          token > sequence.begin ? load_quad(part.rows.controls(token, head)) : Quad{};
      sync_warp();
      float own = 0;
      for (int lane = 0; lane < warp_lanes; ++lane) {
        // With next to no state left, the sum would be nothing but its own rounding.
        sum = by_lane[lane][0] < 1e-7F ? 0 : sum + by_lane[lane][decay_change];
        if (lane == lane_index()) own = static_cast<float>(sum);
      }
      sync_warp();
      if (token >= sequence.begin) finish(token, head, own);
    }
  }

 private:
  GPU_FUNCTION void finish(int token, int head, float gradient) const {
    const ScanPart<width>& part = *this;
    const float step = part.step(token, head);
    const float step_gradient = -gradient * expf(part.log_rate(head)) * sigmoid(step);
    const int64_t step_column = part.shape().value_heads + part.among_all(head);
    store(part.job.control_gradient, token, step_column, step_gradient);
    float* rates = row_of<float>(part.job.rate_gradients, token);
    rates[step_column] = step_gradient;
    rates[part.among_all(head)] = gradient * log_kept(step, part.log_rate(head));
  }
};

template <ScanPass pass, int width>
void enqueue_sweep(Stream& stream, const ScanPart<width>& part) {
  const ScanSweepKernel<width, pass> kernel{part};
  launch(stream, kernel.grid(), kernel);
}

template <int width>
void enqueue_scan_part(Stream& stream, const ScanPart<width>& part) {
  const Grid by_key_head =
      Elementwise::grid(part.scan().output.rows, part.rows.key_heads * warp_lanes);
  launch(stream, by_key_head, ScanInputsKernel<width>{part, {}});
  if (part.job.output_gradient.empty()) return enqueue_sweep<ScanPass::outputs>(stream, part);
  enqueue_sweep<ScanPass::values>(stream, part);
  enqueue_sweep<ScanPass::written_keys>(stream, part);
  enqueue_sweep<ScanPass::readers>(stream, part);
  launch(stream, by_key_head, ScanChannelsKernel<width>{part, {}});
  launch(stream,
         {.x = (part.scan().bounds.columns - 1) * part.rows.value_heads,
          .threads = warp_lanes,
          .shared_bytes = ScanDecayKernel<width>::shared_bytes},
         ScanDecayKernel<width>{part});
}

// As many key heads at a time as the scratch memory has room for.
void enqueue(Workspace& workspace, const DeltaScanGradient& kernel) {
  if (kernel.forward.output.empty()) return;
  const StateShape& shape = kernel.forward.shape;
  const auto group_size = static_cast<int>(shape.value_heads / shape.key_heads);
  const int head_vectors = kernel.output_gradient.empty() ? 1 : head_vector_count;
  with_width_for(shape, [&](auto width) {
    using Rows = ScanRows<width()>;
    const int64_t head_bytes = kernel.forward.output.rows * size_of(DType::f32) *
                               Rows{nullptr, 1, group_size, head_vectors}.row_floats();
    const int64_t most_heads = std::max<int64_t>(1, most_sums_bytes / head_bytes);
    const int64_t share = divide_up(shape.key_heads, divide_up(shape.key_heads, most_heads));
    auto* scratch = reinterpret_cast<float*>(workspace.scratch(share * head_bytes));
    for (int64_t first = 0; first < shape.key_heads; first += share) {
      const auto count = static_cast<int>(std::min(share, shape.key_heads - first));
      enqueue_scan_part<width()>(workspace.stream(),
                                 {kernel, Rows{scratch, count, count * group_size, head_vectors},
                                  static_cast<int>(first)});
    }
  });
}

void enqueue(Workspace& workspace, const DeltaScan& kernel) {
  enqueue(workspace, DeltaScanGradient{.forward = kernel});
}

}  // namespace shardlm::gpu
