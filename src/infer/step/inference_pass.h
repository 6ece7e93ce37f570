// The Pass of one inference step. Each rank computes its own columns of a result, whole, and the
// ranks then gather them, so no sum is ever cut.
#pragma once

#include <functional>

#include "comm/tensor_link.h"
#include "device/arena.h"
#include "infer/cache/kv_cache.h"
#include "infer/step/step_input.h"
#include "infer/step/workspace.h"
#include "model/pass.h"

namespace shardlm {

class InferencePass final : public ForwardOnlyPass {
 public:
  struct Resources {
    Queue& queue;
    TensorLink& link;
    int rank;
    const ModelSpec& spec;
    const Activations& activations;
    const KvCache& cache;
    // If not, each rank is left with its own columns of them.
    bool gathers_logits;
    // Only the host can round an input apart from its product.
    bool rounds_gathered_inputs;
  };

  // Queues the rope angles, which all layers share.
  InferencePass(const Resources& resources, const StepTensors& step);

  void begin_part(std::string_view name) override;
  void keep_only_residual() override { scratch_.rewind(0); }
  Value embed(const Projection& table, float scale) override;
  Value add_positions(const Value& residual, const Matrix& table) override;
  Value repeat(const Value& residual, int64_t streams) override;
  Value zeros(const Value& like, int64_t columns) override;
  Value look_up(const Projection& table, float scale) override;
  void keep_layer_inputs(const Value& residual, const Value& inputs) override;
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
  Value attend(const Value& input, const AttentionHeads& heads, const Split& outputs) override;
  void all_gather(const Value& value, const Split& columns) override;
  Value all_gather_input(const Value& value, const Split& columns,
                         const Projection& reader) override;
  Value drop_idle_rows(const Value& residual, int64_t layer) override;
  void predict(const Value& residual, const Norm& norm, const Projection& head) override;

  Value gate(const Value& value, const Split& columns, const Value& gates) override;
  Value delta_rule(const Value& inputs, const Value& controls, DeltaRule kernel, int64_t layer,
                   const Split& outputs) override;
  Choices route(const Value& scores, Route kernel, const Tensor& expert_scales) override;
  Value join_hidden(const Value& embedded, const Norm& embedding_norm, const Norm& hidden_norm,
                    const Projection& projection) override;
  void predict_draft(const Value& residual, const Norm& norm, const Projection& head,
                     const Value& hidden) override;
  Value look_up_ngrams(const NgramLookup& lookup) override;
  Value convolve(const Value& input, ConvolveRuns kernel, int64_t layer) override;
  Value grouped_linear(const Value& input, const GroupedProjection& projection,
                       const Choices& choices, const Fused& fused) override;
  Value add_grouped_linear(const Value& residual, const Value& input,
                           const GroupedProjection& projection, const Choices& choices) override;

  Footprint footprint() const { return {scratch_.peak_bytes(), largest_operand_}; }

 private:
  void run(const Kernel& kernel) { resources_.queue.run(kernel); }
  void find_rotations();
  void read_rows(const Projection& table, float scale, const Tensor& output);

  bool keeps_all_rows() const {
    return resources_.spec.keeps_all_rows() && step_.hidden_rows.empty();
  }
  Tensor select_predicting(const Tensor& rows);
  void normalize_or_copy(const Tensor& input, const Norm& norm, const Tensor& output);

  Tensor take_sums(int64_t rows, int64_t columns) {
    return scratch_.take(DType::f32, rows, columns);
  }
  // For values whose only use is to be multiplied by a matrix.
  Tensor take_operand(int64_t rows, int64_t columns);
  Tensor own_columns(const Tensor& tensor, const Split& columns) const;
  Tensor rotation(int rope) const;

  // `part` has these `columns` of rows that the ranks have between them, each its share at least.
  void normalize_across_ranks(const Tensor& part, Range columns, const Split& shares,
                              const Norm& norm);
  void grow_queries(const Tensor& queries, QueryGrowth growth);
  // As the Attention kernel takes them.
  Tensor with_values(const Tensor& input, const AttentionHeads& heads);

  // Runs `kernel`, whose output has all the columns, with this rank's rows of the projection.
  void multiply(Linear kernel, const Projection& projection);
  // Calls use(term, rows) for each adapter that has a term, and some of these many rows: one for
  // each of the step's tokens, or for each that predicts. What it takes of the scratch is given
  // back.
  void for_each_term(const LowRankTerms& terms, int64_t rows,
                     const std::function<void(const LowRankTerm&, Range)>& use);
  Tensor interleave(const Tensor& input, Interleaving order);
  void add_term(const Tensor& input, const Norm& norm, const LowRankTerm& term, const Tensor& sums);
  void activate(const Tensor& sums, Activation activation, const Tensor& output);

  Resources resources_;
  StepTensors step_;
  Arena scratch_;
  int64_t largest_operand_ = 0;
};

}  // namespace shardlm
