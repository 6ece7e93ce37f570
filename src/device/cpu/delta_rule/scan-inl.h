// DeltaScan and its gradient. A task has one sequence's key head, with its value heads.
#include <algorithm>
#include <cmath>

#include "device/arena.h"
#include "device/cpu/delta_rule/sweeps-inl.h"
#include "device/cpu/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// What a task works in, in f32.
struct ScanMemory {
  ScanMemory(const DeltaScan& kernel, bool with_gradients, std::byte* memory) : arena(memory) {
    const int64_t tokens = kernel.longest_sequence;
    const auto rows = [&](int64_t columns) {
      const Tensor taken = arena.take(DType::f32, tokens, round_up(columns, band_columns));
      return TokenRows{reinterpret_cast<float*>(taken.data), taken.stride};
    };
    controls = reinterpret_cast<Control*>(arena.take(tokens * int64_t{sizeof(Control)}));
    for (float** each : {&query_factors, &key_factors, &overlaps}) {
      *each = reinterpret_cast<float*>(arena.take(tokens * size_of(DType::f32)));
    }
    for (TokenRows* each : {&queries, &keys}) {
      *each = rows(kernel.shape.key_dim);
    }
    for (TokenRows* each : {&errors, &outputs}) {
      *each = rows(kernel.shape.value_dim);
    }
    if (!with_gradients) return;
    value_gradients = rows(kernel.shape.value_dim);
    for (TokenRows* each : {&head_query_gradients, &query_gradients, &key_gradients}) {
      *each = rows(kernel.shape.key_dim);
    }
  }

  Arena arena;
  Control* controls = nullptr;
  // What gave them their lengths.
  float* query_factors = nullptr;
  float* key_factors = nullptr;
  float* overlaps = nullptr;
  TokenRows queries, keys, errors;
  // Or their gradients.
  TokenRows outputs;
  TokenRows value_gradients, head_query_gradients, query_gradients, key_gradients;
};

// target += factor * source, for whole vectors.
HWY_INLINE void add_multiple(float factor, const float* source, float* target, int64_t count) {
  for (int64_t index = 0; index < count; index += lanes) {
    store(hn::MulAdd(load(source + index), splat(factor), load(target + index)), target + index);
  }
}

HWY_INLINE void multiply_by(float factor, float* values, int64_t count) {
  for (int64_t index = 0; index < count; index += lanes) {
    store(hn::Mul(load(values + index), splat(factor)), values + index);
  }
}

class KeyHeadScan {
 public:
  KeyHeadScan(const DeltaScan& kernel, int64_t task, const ScanMemory& memory)
      : kernel_(kernel),
        shape_(kernel.shape),
        memory_(memory),
        key_head_(task % shape_.key_heads),
        heads_(Range{key_head_, key_head_ + 1}.scaled(shape_.value_heads / shape_.key_heads)),
        query_length_(1 / std::sqrt(static_cast<float>(shape_.key_dim))) {
    const int32_t* bounds = kernel.bounds.row<int32_t>(0) + (task / shape_.key_heads);
    tokens_ = {bounds[0], bounds[1]};
    inputs_ = {tokens_.size(), shape_.key_dim, shape_.value_dim,
               memory.queries, memory.keys,    memory.controls};
    read(queries_in(kernel.channels), memory.queries);
    read(keys_in(kernel.channels), memory.keys);
    const int64_t width = memory.keys.stride;
    for (int64_t token = 0; token < tokens_.size(); ++token) {
      memory.query_factors[token] = scale_to_length(query_length_, memory.queries[token], width);
      memory.key_factors[token] = scale_to_length(1, memory.keys[token], width);
      memory.overlaps[token] = dot_of(memory.queries[token], memory.keys[token], width);
    }
  }

  void scan() const {
    for (int64_t head = heads_.begin; head < heads_.end; ++head) {
      find_controls(head);
      read(values_in(kernel_.channels, head), memory_.errors);
      sweep_outputs(inputs_, memory_.errors, memory_.outputs);
      write(memory_.errors, head_in(kernel_.errors, head));
      write(memory_.outputs, head_in(kernel_.output, head));
    }
  }

  void differentiate(const DeltaScanGradient& kernel) const {
    const int64_t width = memory_.keys.stride;
    std::fill_n(memory_.query_gradients[0], tokens_.size() * width, 0.0F);
    std::fill_n(memory_.key_gradients[0], tokens_.size() * width, 0.0F);
    for (int64_t head = heads_.begin; head < heads_.end; ++head) {
      find_controls(head);
      differentiate_head(kernel, head);
      differentiate_decay(kernel, head);
    }
    const auto undo_scaling = [&](float length, float factor, const float* scaled,
                                  float* gradient) {
      add_multiple(-dot_of(scaled, gradient, width) / (length * length), scaled, gradient, width);
      multiply_by(factor, gradient, width);
    };
    for (int64_t token = 0; token < tokens_.size(); ++token) {
      undo_scaling(query_length_, memory_.query_factors[token], memory_.queries[token],
                   memory_.query_gradients[token]);
      undo_scaling(1, memory_.key_factors[token], memory_.keys[token],
                   memory_.key_gradients[token]);
    }
    write(memory_.query_gradients, queries_in(kernel.channel_gradient));
    write(memory_.key_gradients, keys_in(kernel.channel_gradient));
  }

 private:
  Tensor part_in(const Tensor& tensor, int64_t first, int64_t columns) const {
    return tensor.slice_rows(tokens_).slice_columns({first, first + columns});
  }
  Tensor queries_in(const Tensor& channels) const {
    return part_in(channels, key_head_ * shape_.key_dim, shape_.key_dim);
  }
  Tensor keys_in(const Tensor& channels) const {
    return part_in(channels, (shape_.key_heads + key_head_) * shape_.key_dim, shape_.key_dim);
  }
  Tensor values_in(const Tensor& channels, int64_t head) const {
    const int64_t first = (2 * shape_.key_heads * shape_.key_dim) + (head * shape_.value_dim);
    return part_in(channels, first, shape_.value_dim);
  }
  Tensor head_in(const Tensor& heads, int64_t head) const {
    return part_in(heads, head * shape_.value_dim, shape_.value_dim);
  }

  static void read(const Tensor& source, TokenRows target) {
    for (int64_t token = 0; token < source.rows; ++token) {
      const std::byte* later = source.row(std::min(token + 8, source.rows - 1));
      for (int64_t offset = 0; offset < source.row_bytes(); offset += 64) {
        __builtin_prefetch(later + offset);
      }
      for (int64_t index = 0; index < target.stride; index += lanes) {
        const int64_t left = source.columns - index;
        store(left > 0 ? Row(source, token).get(index, left) : splat(0), target[token] + index);
      }
    }
  }

  static void write(TokenRows source, const Tensor& target) {
    const Tensor rows = Tensor::dense(source.data, DType::f32, target.rows, source.stride);
    for (int64_t token = 0; token < target.rows; ++token) {
      Row(target, token).take(Row(rows, token), target.columns, false);
    }
  }

  static double number_at(const Tensor& tensor, int64_t row, int64_t column) {
    return hn::GetLane(Row(tensor, row).get(column, 1));
  }
  void set_number(double value, const Tensor& tensor, int64_t token, int64_t column) const {
    Row(tensor, tokens_.begin + token).set(splat(static_cast<float>(value)), column, 1);
  }

  double rate_of(int64_t head) const { return std::exp(number_at(kernel_.log_rates, 0, head)); }
  double step_of(int64_t head, int64_t token) const {
    return number_at(kernel_.controls, tokens_.begin + token, shape_.value_heads + head) +
           number_at(kernel_.step_biases, 0, head);
  }

  void find_controls(int64_t head) const {
    const double rate = rate_of(head);
    for (int64_t token = 0; token < tokens_.size(); ++token) {
      memory_.controls[token] = control_of(number_at(kernel_.controls, tokens_.begin + token, head),
                                           step_of(head, token), rate);
    }
  }

  void differentiate_head(const DeltaScanGradient& kernel, int64_t head) const {
    // The first starts as the errors, and the last as the changes' gradients.
    const ValueSide side{memory_.errors, memory_.outputs, memory_.value_gradients};
    const int64_t width = side.changes.stride;
    read(head_in(kernel_.errors, head), side.changes);
    read(head_in(kernel.output_gradient, head), side.output_gradients);
    sweep_change_gradients(inputs_, memory_.overlaps, side.output_gradients, side.value_gradients);
    for (int64_t token = 0; token < tokens_.size(); ++token) {
      const float strength = memory_.controls[token].strength;
      const float slope = dot_of(side.value_gradients[token], side.changes[token], width);
      set_number(slope * strength * (1 - strength), kernel.control_gradient, token, head);
      multiply_by(strength, side.changes[token], width);
      multiply_by(strength, side.value_gradients[token], width);
      // The two sweeps below meet each matrix on the wrong side of the token's own change.
      add_multiple(2 * slope * strength * strength, memory_.keys[token],
                   memory_.key_gradients[token], memory_.keys.stride);
    }
    write(side.value_gradients, values_in(kernel.channel_gradient, head));
    sweep_written_keys(inputs_, side, memory_.key_gradients);
    sweep_readers(inputs_, side, memory_.head_query_gradients, memory_.key_gradients);
  }

  // The gradient of log(kept) is the sum of D times the state, element by element. From the next
  // token's, that grows by d_query . query - d_value . value.
  void differentiate_decay(const DeltaScanGradient& kernel, int64_t head) const {
    const TokenRows values = memory_.errors;
    read(values_in(kernel_.channels, head), values);
    const int64_t width = memory_.keys.stride;
    const double rate = rate_of(head);
    double gradient = 0;
    for (int64_t token = tokens_.size() - 1; token >= 0; --token) {
      const float* query_gradient = memory_.head_query_gradients[token];
      add_multiple(1, query_gradient, memory_.query_gradients[token], width);
      gradient += dot_of(query_gradient, memory_.queries[token], width);
      gradient -= dot_of(memory_.value_gradients[token], values[token], values.stride);
      // With next to no state left, the sum would be nothing but its own rounding.
      if (token == 0 || memory_.controls[token].kept < 1e-7F) gradient = 0;

      const double step = step_of(head, token);
      const double step_gradient = -gradient * rate / (1 + std::exp(-step));
      set_number(step_gradient, kernel.control_gradient, token, shape_.value_heads + head);
      set_number(step_gradient, kernel.rate_gradients, token, shape_.value_heads + head);
      set_number(gradient * log_kept(step, rate), kernel.rate_gradients, token, head);
    }
  }

  const DeltaScan& kernel_;
  StateShape shape_;
  const ScanMemory& memory_;
  int64_t key_head_;
  Range heads_;
  float query_length_;
  Range tokens_;
  HeadInputs inputs_;
};

template <class Task>
void for_each_key_head(const DeltaScan& kernel, bool with_gradients, KernelContext& context,
                       const Task& task) {
  if (kernel.output.empty()) return;
  const int64_t bytes = ScanMemory(kernel, with_gradients, nullptr).arena.used_bytes();
  const int64_t tasks = (kernel.bounds.columns - 1) * kernel.shape.key_heads;
  context.for_each_with_bytes(tasks, bytes, [&](int64_t index, std::byte* scratch) {
    const ScanMemory memory(kernel, with_gradients, scratch);
    task(KeyHeadScan(kernel, index, memory));
  });
}

void run_on_cpu(const DeltaScan& kernel, KernelContext& context) {
  for_each_key_head(kernel, false, context, [](const KeyHeadScan& head) { head.scan(); });
}

void run_on_cpu(const DeltaScanGradient& kernel, KernelContext& context) {
  for_each_key_head(kernel.forward, true, context,
                    [&](const KeyHeadScan& head) { head.differentiate(kernel); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
