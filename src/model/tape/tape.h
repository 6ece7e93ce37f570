// The Pass of training, over one micro-batch. Each operation keeps what its gradient needs and
// records how to work that out; unwinding runs the record backwards.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "model/spec.h"
#include "model/tape/products.h"

namespace shardlm {

// Whole sequences, end to end with no padding.
struct TrainingTokens {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  // As in SelfAttention.
  std::vector<int32_t> bounds{0};
  // The tokens that predict, of which each sequence has one at least, and what each should predict.
  std::vector<int32_t> predicting;
  std::vector<int32_t> targets;
  // Empty, or for each sequence: before its own tokens, it has so many of the first of the sequence
  // before, which then has none from another.
  std::vector<int32_t> shared;

  // Each sequence's first target, then the count of them.
  std::vector<int32_t> target_bounds() const;
};

// From each target's loss, what each sequence's losses are multiplied by.
using SequenceWeights = std::function<std::vector<float>(std::span<const float> losses)>;

struct TapeSettings {
  // The type of the weights, and of activations other than the residual.
  DType dtype = DType::f32;
  // The head scores this many tokens at a time.
  int64_t logit_rows = 1;
  // What each target's loss is multiplied by. Unset: only the losses are wanted.
  std::optional<float> loss_scale;
  // If set, it takes the scale's place. Every target is then scored before any has a gradient.
  SequenceWeights weigh;
};

class Tape final : public Pass {
 public:
  struct Mark {
    int64_t used_bytes = 0;
    size_t steps = 0;
    int64_t values = 0;
  };

  // The tokens must outlive it. A projection, and each weight, must be at the same address when its
  // step is unwound.
  Tape(Queue& queue, Arena& memory, const ModelSpec& spec, const TrainingTokens& tokens,
       const TapeSettings& settings);

  // Training's profile has phases alone, and its ranks each have all of a layer's rows.
  void begin_part(std::string_view /*name*/) override {}
  void keep_only_residual() override {}
  void all_gather(const Value& /*value*/, const Split& /*columns*/) override {}
  Value all_gather_input(const Value& value, const Split& /*columns*/,
                         const Projection& /*reader*/) override {
    return value;
  }

  Value embed(const Projection& table, float scale) override;
  Value add_positions(const Value& residual, const Matrix& table) override;
  Value repeat(const Value& residual, int64_t streams) override;
  Value zeros(const Value& like, int64_t columns) override;
  Value look_up(const Projection& table, float scale) override { return embed(table, scale); }
  void keep_layer_inputs(const Value& /*residual*/, const Value& inputs) override {
    layer_inputs_ = inputs;
  }
  Value layer_input(const Value& residual, Range columns) override;
  Value normalize(const Value& input, const Norm& norm, int64_t groups) override;
  Value scale(const Value& input, float factor) override;
  Value activate(const Value& input, Activation activation) override;
  Value add_product(const GroupedValue& residual, const GroupedValue& left,
                    const GroupedValue& right, float scale) override;
  Value scale_residual(const Value& residual, const Tensor& factor) override;
  Value linear(const Value& input, const Projection& projection, const Fused& fused) override;
  Value add_linear(const Value& residual, const Value& input,
                   const Projection& projection) override;
  Value add_normalized(const Value& residual, const Value& input, const Norm& norm) override;
  Value add_scaled(const Value& residual, const Value& input, float scale) override;
  Sparsity choose_groups(const Value& input, const Norm& norm, const Indexer& indexer,
                         int64_t layer) override;
  Value attend(const Value& projected, const AttentionHeads& heads, const Split& outputs) override;
  Value gate(const Value& value, const Split& columns, const Value& gates) override;
  Value delta_rule(const Value& own_inputs, const Value& own_controls, DeltaRule kernel,
                   int64_t layer, const Split& outputs) override;
  Choices route(const Value& scores, Route kernel, const Tensor& expert_scales) override;
  Value look_up_ngrams(const NgramLookup& lookup) override;
  Value convolve(const Value& own_input, ConvolveRuns kernel, int64_t layer) override;
  Value grouped_linear(const Value& input, const GroupedProjection& projection,
                       const Choices& choices, const Fused& fused) override;
  Value add_grouped_linear(const Value& residual, const Value& input,
                           const GroupedProjection& projection, const Choices& choices) override;
  Value drop_idle_rows(const Value& residual, int64_t /*layer*/) override { return residual; }
  void predict(const Value& residual, const Norm& norm, const Projection& head) override;

  Mark mark() const { return {memory_.used_bytes(), steps_.size(), std::ssize(gradients_)}; }
  // Runs the gradients of what was recorded since the mark, last first, and frees its memory.
  // Only a residual, the layers' inputs and lent keys and values may cross a mark.
  void unwind(Mark mark, const Gradients& gradients);
  // Keeps the residual that `work` returns, and nothing else of what it did.
  Value keep_only_result(const std::function<Value()>& work);

  // One for each target. With a loss scale, they are known once the head is unwound.
  std::vector<float> losses() const { return download(losses_); }

  // How often each routed expert has been chosen so far, in all layers together.
  const std::vector<int64_t>& expert_loads() const { return expert_loads_; }
  // Adds RouteGradient's costs to the loss of the layers that are yet to be unwound.
  void set_expert_costs(std::vector<float> costs) { expert_costs_ = std::move(costs); }
  // What that has added for each token.
  std::vector<float> token_costs() const { return download(token_costs_); }

 private:
  using Step = std::function<void(const Gradients&)>;

  Tensor upload(const std::vector<int32_t>& values);
  std::vector<float> download(const Tensor& vector) const;
  Tensor narrow(int64_t columns) { return memory_.take(settings_.dtype, ids_.columns, columns); }
  Tensor wide(int64_t columns) { return memory_.take(DType::f32, ids_.columns, columns); }
  Tensor narrow_like(const Tensor& other) {
    return memory_.take(settings_.dtype, other.rows, other.columns);
  }
  void forget(Mark mark);
  void rescale(const Tensor& values, float scale);

  Value new_value(const Tensor& tensor);
  // With memory for its gradient now, so that it outlives the marks that follow.
  Value new_sum(int64_t columns);
  Value next_residual(const Value& residual);
  // To be written, for a value whose readers each have columns of their own.
  Tensor gradient_columns(const Value& value, Range columns);
  // Adds to a value's gradient one that nothing else uses.
  void add_gradient(const Value& value, const Tensor& gradient);
  // The sum of what was added, in the narrow type. It must not be written to.
  Tensor gradient_of(const Value& value);

  // Each of these runs one operation, and records its step.
  Value narrowed(const Value& input);
  Value operand_of(const Value& input, const Norm& norm);
  Value activate(const Value& input, Activation activation, int64_t columns);
  void multiply(const Value& input, const Projection& projection, const Tensor& addend,
                const Value& output);
  Value reorder(const Value& input, std::span<const Range> order);

  Tensor normalized(const Tensor& input, const Norm& norm);
  void normalize_gradient(const Value& input, const Norm& norm, const Tensor& output_gradient,
                          const Gradients& gradients);
  void run_with_weights(NormalizeGradient kernel, const Gradients& gradients);

  // In mixers.cpp. A mixer takes every sequence whole, with a copy of the tokens that it shares.
  void lay_out_sequences();
  Value spread(const Value& value, Range columns);
  Value keep_own_rows(const Value& whole);
  // Keys beside values, as attention takes them, of a layer whose later ones read them.
  struct LentHeads {
    Tensor values;
    Tensor gradient;
  };
  void lay_out_lent_heads();
  // None if no layer shares that one's.
  LentHeads lent_heads(const AttentionHeads& heads) const;
  void rotate(const Tensor& part, const AttentionHeads& heads, bool reverse);
  void differentiate_attention(const Value& input, const AttentionHeads& heads,
                               const SelfAttention& attention, const Tensor& output_gradient,
                               const Gradients& gradients);
  // In place. It is its own gradient.
  void grow_queries(const Tensor& queries, QueryGrowth growth);

  // In outer.cpp.
  void read_rows(const Matrix& table, const Tensor& indices, bool accumulate, const Tensor& output);
  // Adds `gradient` to those rows of the table's.
  void scatter(const Tensor& gradient, const Tensor& indices, const Tensor& table,
               std::optional<int64_t> spared_row, const Gradients& gradients);
  void adapt_embedding(const Value& residual, const TrainingParts& parts);
  // Returns the gradient of `input`.
  Tensor differentiate_head(const Tensor& input, const Projection& head,
                            const Gradients& gradients);
  // Without `weights`, which are by sequence, it finds only the losses.
  void score(const Tensor& input, const Projection& head, std::span<const float> weights,
             const Gradients& gradients, const Tensor& input_gradient);

  // In experts.cpp. Calls `visit` for each expert, with its part of the group's choices.
  struct ExpertPart;
  void for_each_expert(const GroupedProjection& group, const Tensor& tokens,
                       std::span<const int32_t> bounds,
                       const std::function<void(const ExpertPart&)>& visit);
  Value add_biased_experts(const Value& residual, const Value& input,
                           const GroupedProjection& projection, const Choices& choices);
  void differentiate_expert(const ExpertPart& part, const ProductInput& input,
                            const Tensor& output_gradient, const Tensor& input_gradient,
                            const Gradients& gradients);

  Queue& queue_;
  Arena& memory_;
  TapeSettings settings_;
  const ModelSpec& spec_;
  const TrainingTokens& tokens_;
  Products products_;
  std::vector<int32_t> segments_;
  Tensor ids_;
  Tensor positions_;
  Tensor predicting_;
  Tensor targets_;
  Tensor losses_;
  Tensor token_costs_;

  // These are of the whole sequences.
  struct Stretch {
    Range tokens;
    Range whole;
    bool is_copy = false;
  };
  std::vector<Stretch> stretches_;
  std::vector<int32_t> whole_positions_;
  std::vector<int32_t> whole_bounds_{0};
  Tensor bounds_;
  int64_t longest_sequence_ = 0;
  std::vector<Tensor> rotations_;
  // By rope, like those.
  std::vector<Tensor> frequencies_;

  std::map<int64_t, LentHeads> lent_;
  Value layer_inputs_;

  std::vector<Step> steps_;
  // By Value::id, and none until something is added. A residual keeps its id from sum to sum, as
  // its gradient passes through each unchanged.
  std::vector<Tensor> gradients_;

  // The projections of one branch read its input through one norm.
  struct Normalized {
    int64_t input_id = 0;
    const std::byte* weight = nullptr;
    Value output;
  };
  std::optional<Normalized> normalized_;
  // Of the latest route()'s choices: the weights, and the host's copy of the bounds.
  Value choice_weights_;
  std::vector<int32_t> choice_bounds_;
  std::vector<int64_t> expert_loads_;
  std::vector<float> expert_costs_;
};

}  // namespace shardlm
