// The Pass of training, over one micro-batch. Each operation keeps what its gradient needs and
// records how to work that out; unwinding runs the record backwards.
#pragma once

#include <functional>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "model/pass.h"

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
  };

  // Uploads the tokens. A weight must be at the same address when its step is unwound.
  Tape(Queue& queue, Arena& memory, const ModelSpec& spec, const TrainingTokens& tokens,
       const TapeSettings& settings);

  Tensor embed_tokens(const Projection& table, float scale) override;
  Tensor add_positions(const Tensor& residual, const Matrix& table) override;
  Tensor project(const Tensor& input, const Norm& norm, const Projection& projection) override;
  Tensor attend(const Tensor& qkv, const AttentionWeights& weights, int64_t layer) override;
  Tensor project_and_activate(const Tensor& input, const Norm& norm, const Projection& projection,
                              Activation activation) override;
  Tensor add_projection(const Tensor& residual, const Tensor& input, const Projection& projection,
                        const Norm& norm) override;
  Tensor recur(const Tensor& residual, const Norm& norm, const DeltaNetWeights& weights,
               int64_t layer) override;
  Tensor add_experts(const Tensor& residual, const Norm& norm,
                     const ExpertsWeights& weights) override;
  void predict(const Tensor& residual, const Norm& norm, const Projection& head) override;

  Mark mark() const { return {memory_.used_bytes(), steps_.size()}; }
  // Runs the gradients of what was recorded since the mark, last first, and frees its memory.
  void unwind(Mark mark, const Gradients& gradients);
  // Keeps the residual that `work` returns, and nothing else of what it did.
  Tensor keep_only_result(const std::function<Tensor()>& work);

  // One for each target. With a loss scale, they are known once the head is unwound.
  Tensor losses() const { return losses_; }

 private:
  using Step = std::function<void(const Gradients&)>;

  Tensor upload(const std::vector<int32_t>& values);
  Tensor narrow(int64_t columns) { return memory_.take(settings_.dtype, ids_.columns, columns); }
  Tensor wide(int64_t columns) { return memory_.take(DType::f32, ids_.columns, columns); }
  void forget(Mark mark);

  // Adds the residual's gradient to those rows of the table's.
  void scatter(const Tensor& indices, const Tensor& table, std::optional<int64_t> spared_row,
               const Gradients& gradients);
  Tensor normalize(const Tensor& input, const Norm& norm);
  void add_normalized(const Tensor& branch, const Norm& norm, const Tensor& sum);
  void unnormalize(NormalizeGradient kernel, const Gradients& gradients);
  // Records a step that turns branch_gradient_ from the output's gradient into the input's.
  void multiply(const Tensor& input, const Projection& projection, const Tensor& addend,
                const Tensor& output);
  void multiply_gradient(const Tensor& input, const Tensor& weights, const Tensor& output_gradient,
                         float scale, const Gradients& gradients);
  // Returns the gradient of `input`, if there is a loss scale.
  Tensor score(const Tensor& input, const Projection& head, const Gradients& gradients);

  Queue& queue_;
  Arena& memory_;
  TapeSettings settings_;
  std::optional<int64_t> padding_id_;
  Tensor ids_;
  Tensor positions_;
  Tensor bounds_;
  Tensor predicting_;
  Tensor targets_;
  Tensor losses_;
  int64_t longest_sequence_ = 0;
  std::vector<Tensor> rotations_;
  std::vector<Step> steps_;
  // A block is a chain that leaves the residual and rejoins it. So while unwinding, only two
  // gradients are alive: the residual's, and that of the latest tensor on the branch.
  Tensor residual_gradient_;
  Tensor branch_gradient_;
};

}  // namespace shardlm
