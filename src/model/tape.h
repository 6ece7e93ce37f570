// The Pass of training, over one micro-batch. Each operation keeps what its gradient needs and
// records how to work that out; unwinding runs the record backwards.
#pragma once

#include <functional>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "model/spec.h"

namespace shardlm {

// Whole sequences, end to end with no padding.
struct TrainingTokens {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  // As in SelfAttention.
  std::vector<int32_t> bounds{0};
  // The tokens that predict, which include each sequence's last, and what each should predict.
  std::vector<int32_t> predicting;
  std::vector<int32_t> targets;
};

// Where gradients go: `values` has an element for each of the flat `weights`.
struct Gradients {
  Tensor weights;
  Tensor values;
  // Otherwise each parameter's gradient is replaced, which suits only those that are used once.
  bool accumulate = false;

  // None for a parameter outside `weights`, which is frozen.
  Tensor of(const Tensor& parameter) const;
};

struct TapeSettings {
  // The type of the weights, and of activations other than the residual.
  DType dtype = DType::f32;
  // The head scores this many tokens at a time.
  int64_t logit_rows = 1;
  // What each target's loss is multiplied by. Unset: only the losses are wanted.
  std::optional<float> loss_scale;
};

class Tape final : public Pass {
 public:
  struct Mark {
    int64_t used_bytes = 0;
    size_t steps = 0;
    int64_t values = 0;
  };

  // Uploads the tokens. A weight must be at the same address when its step is unwound.
  Tape(Queue& queue, Arena& memory, const ModelSpec& spec, const TrainingTokens& tokens,
       const TapeSettings& settings);

  // Training's profile has phases alone, and its ranks each have all of a layer's rows.
  void begin_part(std::string_view /*name*/) override {}
  void all_gather(const Value& /*value*/, const Split& /*columns*/) override {}
  Value all_gather_input(const Value& value, const Split& /*columns*/,
                         const Projection& /*reader*/) override {
    return value;
  }

  Value embed(const Projection& table, float scale) override;
  Value add_positions(const Value& residual, const Matrix& table) override;
  Value linear(const Value& input, const Projection& projection, const Fused& fused) override;
  Value add_linear(const Value& residual, const Value& input,
                   const Projection& projection) override;
  Value add_normalized(const Value& residual, const Value& input, const Norm& norm) override;
  Value attend(const Value& input, const AttentionHeads& heads, const Split& outputs) override;
  Value drop_idle_rows(const Value& residual, int64_t /*layer*/) override { return residual; }
  void predict(const Value& residual, const Norm& norm, const Projection& head) override;

  Mark mark() const { return {memory_.used_bytes(), steps_.size(), std::ssize(gradients_)}; }
  // Runs the gradients of what was recorded since the mark, last first, and frees its memory.
  // Only a residual may cross a mark.
  void unwind(Mark mark, const Gradients& gradients);
  // Keeps the residual that `work` returns, and nothing else of what it did.
  Value keep_only_result(const std::function<Value()>& work);

  // One for each target. With a loss scale, they are known once the head is unwound.
  Tensor losses() const { return losses_; }

 private:
  using Step = std::function<void(const Gradients&)>;

  Tensor upload(const std::vector<int32_t>& values);
  Tensor narrow(int64_t columns) { return memory_.take(settings_.dtype, ids_.columns, columns); }
  Tensor wide(int64_t columns) { return memory_.take(DType::f32, ids_.columns, columns); }
  void forget(Mark mark);

  Value new_value(const Tensor& tensor);
  // Adds to a value's gradient one that nothing else uses.
  void add_gradient(const Value& value, const Tensor& gradient);
  // The sum of what was added, in the narrow type. It must not be written to.
  Tensor gradient_of(const Value& value);

  // Each of these runs one operation, and records its step.
  Value normalize(const Value& input, const Norm& norm);
  Value activate(const Value& input, Activation activation, int64_t columns);
  void multiply(const Value& input, const Projection& projection, const Tensor& addend,
                const Value& output);

  Tensor normalized(const Tensor& input, const Norm& norm);
  void normalize_gradient(const Value& input, const Norm& norm, const Tensor& output_gradient,
                          const Gradients& gradients);
  void run_with_weights(NormalizeGradient kernel, const Gradients& gradients);
  // Adds the residual's gradient to those rows of the table's.
  void scatter(const Value& residual, const Tensor& indices, const Tensor& table,
               std::optional<int64_t> spared_row, const Gradients& gradients);
  void multiply_gradient(const Tensor& input, const Tensor& weights, const Tensor& output_gradient,
                         float scale, const Gradients& gradients);
  // Returns the gradient of `input`, if there is a loss scale.
  Tensor score(const Tensor& input, const Projection& head, const Gradients& gradients);

  Queue& queue_;
  Arena& memory_;
  TapeSettings settings_;
  const ModelSpec& spec_;
  Tensor ids_;
  Tensor positions_;
  Tensor bounds_;
  Tensor predicting_;
  Tensor targets_;
  Tensor losses_;
  int64_t longest_sequence_ = 0;
  std::vector<Tensor> rotations_;
  std::vector<Step> steps_;
  // By Value::id, and none until something is added. A residual keeps its id from sum to sum, as
  // its gradient passes through each unchanged.
  std::vector<Tensor> gradients_;
};

}  // namespace shardlm
