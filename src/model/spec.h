// A model's architecture as data: what each layer computes, and a table of its parameters.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "device/kernels.h"

namespace shardlm {

// A matrix with a row for each output, or a vector as a single column.
struct Parameter {
  // The checkpoint's name for the tensor, as transformers saves it.
  std::string name;
  int64_t rows = 0;
  int64_t columns = 1;
  bool is_vector = false;
  // The checkpoint holds it as [columns, rows].
  bool transposed = false;
  // A slice of a fused tensor: where its rows start there, and how many that tensor has (0 if it
  // is not a slice).
  int64_t first_row = 0;
  int64_t fused_rows = 0;
};

// An index into ModelSpec::parameters. Tied weights are one parameter named in two places.
using ParameterId = int;

struct NormSpec {
  NormKind kind = NormKind::none;
  float epsilon = 0;
  std::optional<ParameterId> weight;
  std::optional<ParameterId> bias;
};

struct ProjectionSpec {
  ParameterId weight = 0;
  std::optional<ParameterId> bias;
};

// Rotary position embedding, with any scaling already applied.
struct RopeSpec {
  std::vector<float> frequencies;
  float scale = 1;
};

// Its state is KV pages.
struct AttentionSpec {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  float scale = 1;
  // As in Attention::window.
  int64_t window = 0;
  // An index into ModelSpec::ropes.
  std::optional<int> rope;
  ProjectionSpec query;
  ProjectionSpec key;
  ProjectionSpec value;
  ProjectionSpec output;
  NormSpec query_norm;
  NormSpec key_norm;
};

// down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x)).
struct DenseMlpSpec {
  Activation activation = Activation::none;
  std::optional<ProjectionSpec> gate;
  ProjectionSpec up;
  ProjectionSpec down;
};

// x += mixer(mixer_norm(x)), then x += mlp(mlp_norm(x)).
struct LayerSpec {
  NormSpec mixer_norm;
  std::variant<AttentionSpec> mixer;
  NormSpec mlp_norm;
  std::variant<DenseMlpSpec> mlp;
};

struct ModelSpec {
  // config.json's model_type.
  std::string family;
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  // The longest sequence, prompt and reply together.
  int64_t context = 0;
  // The embedding's type in the checkpoint or, with no weights at hand, what config.json says.
  std::optional<DType> stored_dtype;

  ParameterId embedding = 0;
  // As in PyTorch's Embedding, looking this token up gives its row no gradient.
  std::optional<int64_t> padding_id;
  // Learned absolute positions: [context, hidden].
  std::optional<ParameterId> position_embedding;
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  ParameterId head = 0;

  std::vector<Parameter> parameters;
};

}  // namespace shardlm
