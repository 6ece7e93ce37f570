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

// This rank's rows of a matrix, or of several that read the same input. For inference the device
// lays the matrix out; for training it is plain, dense rows.
struct Projection {
  Matrix matrix;
  Tensor bias;
  // Only in training. For inference an adapter is merged as the weights load.
  std::vector<Adapter> adapters;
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
  Projection qkv;
  Norm query_norm;
  Norm key_norm;
  Projection output;
};

struct DenseMlpWeights {
  Activation activation = Activation::none;
  Projection up;
  Projection down;
};

struct LayerWeights {
  Norm mixer_norm;
  std::variant<AttentionWeights> mixer;
  Norm mlp_norm;
  std::variant<DenseMlpWeights> mlp;
};

// What comes before the first layer and after the last.
struct OuterWeights {
  Projection embedding;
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
