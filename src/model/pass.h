// The operations that layers are written in. Inference runs them, and the tape of training records
// them too. An implementation knows the step's tokens, and owns the memory of what it returns.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "device/device.h"
#include "model/query_growth.h"
#include "model/weights/projection.h"

namespace shardlm {

// An operation's result, with a row for each token.
struct Value {
  Tensor tensor;
  // By this the tape knows its gradient.
  int64_t id = 0;
};

// What a product does in the same kernel, where it can: before it, and after it.
struct Fused {
  Norm norm;
  // Of a gate and its values, it gives activation(gate) * values.
  Activation activation = Activation::none;
};

// Causal attention with this rank's heads, as the Attention kernel describes it.
struct AttentionHeads {
  // Whose keys and values they are.
  int64_t layer = 0;
  Range query_heads;
  Range kv_heads;
  int64_t group_size = 1;
  int64_t head_dim = 0;
  Norm query_norm;
  Norm key_norm;
  // Each norm is over all the layer's heads together, whichever ranks have them.
  bool norms_span_heads = false;
  QueryGrowth growth;
  // An index into ModelSpec::ropes.
  std::optional<int> rope;
  float scale = 1;
  int64_t window = 0;
  Tensor sinks;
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

  // Names what follows in a profile. Only the residual lives on from the part before.
  virtual void begin_part(std::string_view name) = 0;

  virtual Value embed(const Projection& table, float scale) = 0;
  virtual Value add_positions(const Value& residual, const Matrix& table) = 0;

  virtual Value linear(const Value& input, const Projection& projection, const Fused& fused) = 0;
  virtual Value add_linear(const Value& residual, const Value& input,
                           const Projection& projection) = 0;
  virtual Value add_normalized(const Value& residual, const Value& input, const Norm& norm) = 0;
  virtual Value add_scaled(const Value& residual, const Value& input, float scale) = 0;
  // The input starts with the queries, the keys and the values.
  virtual Value attend(const Value& input, const AttentionHeads& heads, const Split& outputs) = 0;
  // Multiplies this rank's columns by the sigmoid of the last columns of `gates`, and uses them up.
  virtual Value gate(const Value& value, const Split& columns, const Value& gates) = 0;

  // In these two, the kernel has the weights and the shapes, and the pass fills in the rest.
  virtual Value delta_rule(const Value& inputs, const Value& controls, DeltaRule kernel,
                           int64_t layer, const Split& outputs) = 0;
  virtual Choices route(const Value& scores, Route kernel) = 0;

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

  // Comes after a layer's mixer. Tokens do not meet again after the last one, so from there on a
  // pass may keep only the rows of those that predict.
  virtual Value drop_idle_rows(const Value& residual, int64_t layer) = 0;
  // Ends the pass: scores the vocabulary at the tokens that predict.
  virtual void predict(const Value& residual, const Norm& norm, const Projection& head) = 0;
};

// Adds what only a prediction head does, which drafts and is never trained.
class ForwardOnlyPass : public Pass {
 public:
  // The projection of each embedding beside the hidden state before it, each through its norm. It
  // uses the embeddings up, and starts a residual.
  virtual Value join_hidden(const Value& embedded, const Norm& embedding_norm,
                            const Norm& hidden_norm, const Projection& projection) = 0;
};

}  // namespace shardlm
