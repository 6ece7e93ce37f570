// A rank's weights as the decoder sees them: views of device memory, and how each is cut.
#pragma once

#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "base/split.h"
#include "device/kernels.h"
#include "model/spec.h"

namespace shardlm {

// Adds scale * b * a * input to some of a projection's outputs.
struct Adapter {
  Tensor a;
  Tensor b;
  float scale = 1;
  Range outputs;
};

// What saved adapters add to this rank's rows of a matrix: B (A x). It is kept apart from the
// matrix, whose rounding would erase most of a small change.
struct LowRankTerm {
  struct Part {
    // With the adapter's scale in it.
    Matrix b;
    // Among the outputs of `a`, and among the rows of the matrix.
    Range inputs;
    Range outputs;
  };

  // Each adapter's A, whole, one below another.
  Matrix a;
  std::vector<Part> parts;

  bool empty() const { return parts.empty(); }
};

// This rank's rows of a matrix, or of several that read the same input. For inference the device
// lays the matrix out; for training it is plain, dense rows.
struct Projection {
  Matrix matrix;
  Tensor bias;
  // Only in training.
  std::vector<Adapter> adapters;
  // Only in inference. It comes before the gate, so with it a gate's rows and its values' are one
  // matrix that is not gated.
  LowRankTerm term;
  // Which outputs each rank computes. Empty for outputs that never leave their rank.
  Split outputs;
};

struct AttentionWeights {
  AttentionSpec spec;
  // The columns of the heads' output that each rank computes.
  Split outputs;
  Range query_heads;
  // Those that the query heads use. Another rank may hold some of them too.
  Range kv_heads;
  // Gated attention's gates come last.
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection output;
};

struct DeltaNetWeights {
  DeltaNetSpec spec;
  // The columns of the heads' output that each rank computes.
  Split outputs;
  Range value_heads;
  // Those that the value heads use. Another rank may hold some of them too.
  Range key_heads;
  // As in DeltaRule, for this rank's heads.
  Projection inputs;
  Projection controls;
  Tensor filters;
  Tensor log_rates;
  Tensor step_biases;
  Norm norm;
  Projection output;

  StateShape state_shape() const {
    return {key_heads.size(), value_heads.size(), spec.key_dim, spec.value_dim, filters.rows};
  }
};

struct DenseMlpWeights {
  Activation activation = Activation::none;
  Projection up;
  Projection down;
};

struct AdaptedExpert {
  // Among all of the layer's experts.
  int64_t expert = 0;
  LowRankTerm up;
  LowRankTerm down;
};

// This rank's rows of consecutive experts of one width.
struct ExpertBank {
  Range experts;
  // A token's choices among them, and among those before them.
  Range choices;
  Activation activation = Activation::none;
  // None is gated if any has a term, as in a Projection.
  std::vector<Matrix> up;
  Split hidden;
  std::vector<Matrix> down;
  std::vector<AdaptedExpert> adapted;
};

struct ExpertsWeights {
  // Whole on every rank, which saves a gather: the routed experts' scores, then the shared one's.
  Projection router;
  int64_t shared = 0;
  int64_t chosen = 1;
  bool normalizes = false;
  // One, or two if the shared expert has a width of its own.
  std::vector<ExpertBank> banks;
  Split outputs;
};

struct LayerWeights {
  Norm mixer_norm;
  std::variant<AttentionWeights, DeltaNetWeights> mixer;
  Norm mixer_output_norm;
  Norm mlp_norm;
  std::variant<DenseMlpWeights, ExpertsWeights> mlp;
  Norm mlp_output_norm;

  // The columns of the MLP's hidden values that each rank computes; with experts, of a routed one.
  const Split& mlp_hidden() const {
    const auto* dense = std::get_if<DenseMlpWeights>(&mlp);
    return dense != nullptr ? dense->up.outputs : std::get<ExpertsWeights>(mlp).banks[0].hidden;
  }
};

// What comes before the first layer and after the last.
struct OuterWeights {
  Projection embedding;
  float embedding_scale = 1;
  // Whole on every rank.
  std::optional<Matrix> position_embedding;
  Norm final_norm;
  Projection head;
};

// Weights stay valid while their pointer lives, so a store may gather them on demand and free
// them after use.
class WeightStore {
 public:
  virtual ~WeightStore() = default;
  virtual std::shared_ptr<const OuterWeights> outer() = 0;
  virtual std::shared_ptr<const LayerWeights> layer(int64_t index) = 0;
};

}  // namespace shardlm
