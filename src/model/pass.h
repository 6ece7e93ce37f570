// The operations that layers are written in. Inference runs them, and the tape of training records
// them too. An implementation knows the step's tokens, and owns the memory of what it returns.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "device/device.h"
#include "model/ngram_table.h"
#include "model/query_growth.h"
#include "model/weights/projection.h"

namespace shardlm {

// An operation's result, with a row for each token.
struct Value {
  Tensor tensor;
  // By this the tape knows its gradient.
  int64_t id = 0;
};

// A value as the Multiply kernel takes it.
struct GroupedValue {
  Value value;
  int64_t groups = 1;

  GroupedRows rows() const { return {value.tensor, groups}; }
};

// Calls `visit(a group's norm, its columns)`, for a norm whose weight has a part for each group.
template <class Visit>
void for_each_norm_group(const Norm& norm, int64_t groups, const Visit& visit) {
  for (int64_t group = 0; group < groups; ++group) {
    const Range columns = Range{group, group + 1}.scaled(norm.width() / groups);
    Norm own = norm;
    own.weight = norm.weight.slice_columns(columns);
    visit(own, columns);
  }
}

// What a product does in the same kernel, where it can: before it, and after it.
struct Fused {
  Norm norm;
  // Of a gate and its values, it gives activation(gate) * values.
  Activation activation = Activation::none;
};

// Causal attention with this rank's heads, as the Attention kernel describes it.
struct AttentionHeads {
  int64_t layer = 0;
  // If it has only queries: the layer whose keys and values it reads.
  std::optional<int64_t> kv_layer;
  Range query_heads;
  Range kv_heads;
  int64_t group_size = 1;
  int64_t head_dim = 0;
  Norm query_norm;
  Norm key_norm;
  Norm value_norm;
  // The input has no values: they are the keys as they were before their norm.
  bool values_are_keys = false;
  // Each norm is over all the layer's heads together, whichever ranks have them.
  bool norms_span_heads = false;
  QueryGrowth growth;
  // An index into ModelSpec::ropes.
  std::optional<int> rope;
  float scale = 1;
  int64_t window = 0;
  Tensor sinks;
  Sparsity sparsity;

  int64_t input_columns() const {
    const int64_t kv_parts = values_are_keys ? 1 : 2;
    return (query_heads.size() + (kv_layer ? 0 : kv_parts * kv_heads.size())) * head_dim;
  }
};

// Chooses what each token's heads see, as the ChooseGroups kernel describes it.
struct Indexer {
  int64_t head_dim = 0;
  int64_t group_tokens = 1;
  int64_t chosen_groups = 0;
  // An index into ModelSpec::ropes.
  int rope = 0;
  Projection projection;
  Norm query_norm;
  Norm key_norm;
};

// Waits for the queue. A rehearsal has none to give.
inline std::vector<int32_t> download_bounds(Queue& queue, const Choices& choices) {
  if (choices.bounds.data == nullptr) return {};
  std::vector<int32_t> bounds(choices.bounds.columns);
  queue.download(choices.bounds, Tensor::dense(bounds.data(), DType::i32, 1, std::ssize(bounds)));
  queue.sync();
  return bounds;
}

// A result that is cut has room for all its columns, and only this rank's are there until
// all_gather(). An operation that takes a `residual` uses it up, and returns the new one.
class Pass {
 public:
  virtual ~Pass() = default;

  // Names what follows in a profile.
  virtual void begin_part(std::string_view name) = 0;
  // The model's residual lives on from here, and no other value.
  virtual void keep_only_residual() = 0;

  // These three make the model's residual.
  virtual Value embed(const Projection& table, float scale) = 0;
  virtual Value add_positions(const Value& residual, const Matrix& table) = 0;
  virtual Value repeat(const Value& residual, int64_t streams) = 0;

  // These two start a sum, which may stand wherever a residual does.
  virtual Value zeros(const Value& like, int64_t columns) = 0;
  virtual Value look_up(const Projection& table, float scale) = 0;

  // A sum that is made before the first block, and that any block may read a part of.
  virtual void keep_layer_inputs(const Value& residual, const Value& inputs) = 0;
  virtual Value layer_input(const Value& residual, Range columns) = 0;

  // These three take a residual or what a projection with no activation gave, whole.
  virtual Value normalize(const Value& input, const Norm& norm, int64_t groups) = 0;
  virtual Value scale(const Value& input, float factor) = 0;
  virtual Value activate(const Value& input, Activation activation) = 0;
  virtual Value add_product(const GroupedValue& residual, const GroupedValue& left,
                            const GroupedValue& right, float scale) = 0;
  // By the one element of a fixed parameter.
  virtual Value scale_residual(const Value& residual, const Tensor& factor) = 0;

  virtual Value linear(const Value& input, const Projection& projection, const Fused& fused) = 0;
  virtual Value add_linear(const Value& residual, const Value& input,
                           const Projection& projection) = 0;
  virtual Value add_normalized(const Value& residual, const Value& input, const Norm& norm) = 0;
  virtual Value add_scaled(const Value& residual, const Value& input, float scale) = 0;
  // For attend(), from the input of its projection. No gradient passes through it.
  virtual Sparsity choose_groups(const Value& input, const Norm& norm, const Indexer& indexer,
                                 int64_t layer) = 0;
  // The input starts with the queries, the keys and the values.
  virtual Value attend(const Value& input, const AttentionHeads& heads, const Split& outputs) = 0;
  // Multiplies this rank's columns by the sigmoid of the last columns of `gates`, and uses them up.
  virtual Value gate(const Value& value, const Split& columns, const Value& gates) = 0;

  // In these two, the kernel has the weights and the shapes, and the pass fills in the rest.
  virtual Value delta_rule(const Value& inputs, const Value& controls, DeltaRule kernel,
                           int64_t layer, const Split& outputs) = 0;
  virtual Choices route(const Value& scores, Route kernel, const Tensor& expert_scales) = 0;

  // These two are only for CPUs. The first is cut, and the second takes a whole, normalized value
  // and a kernel as delta_rule() does.
  virtual Value look_up_ngrams(const NgramLookup& lookup) = 0;
  virtual Value convolve(const Value& input, ConvolveRuns kernel, int64_t layer) = 0;

  // From a row for each token to one for each of the latest route()'s choices, and back.
  virtual Value grouped_linear(const Value& input, const GroupedProjection& projection,
                               const Choices& choices, const Fused& fused) = 0;
  virtual Value add_grouped_linear(const Value& residual, const Value& input,
                                   const GroupedProjection& projection, const Choices& choices) = 0;

  virtual void all_gather(const Value& value, const Split& columns) = 0;
  // Likewise for a value that only `reader` will read, with no norm. The result is good for no
  // other.
  virtual Value all_gather_input(const Value& value, const Split& columns,
                                 const Projection& reader) = 0;

  // Comes after a layer's mixer. After the last one that caches anything, a pass may keep only the
  // rows of the tokens that predict.
  virtual Value drop_idle_rows(const Value& residual, int64_t layer) = 0;
  // Ends the pass: scores the vocabulary at the tokens that predict.
  virtual void predict(const Value& residual, const Norm& norm, const Projection& head) = 0;
};

// Adds what only a prediction head or an assistant does, which draft and are never trained.
class ForwardOnlyPass : public Pass {
 public:
  // The projection of each embedding beside the hidden state before it, each through any norm. It
  // uses the embeddings up, and starts a residual.
  virtual Value join_hidden(const Value& embedded, const Norm& embedding_norm,
                            const Norm& hidden_norm, const Projection& projection) = 0;
  // Ends an assistant's pass, in which every token predicts. `hidden` is for its next.
  virtual void predict_draft(const Value& residual, const Norm& norm, const Projection& head,
                             const Value& hidden) = 0;
};

}  // namespace shardlm
