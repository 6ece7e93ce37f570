// A model's architecture as data: what each layer computes, and a table of its parameters.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "device/kernels.h"

namespace shardlm {

// An index into ModelSpec::parameters. Tied weights are one parameter named in two places.
using ParameterId = int;

// Where a checkpoint that stacks a layer's experts has one expert's matrix: in the tensor
// [count, rows, columns] of this name, at `index`, from `first_row` on.
struct StackedPlace {
  std::string name;
  int64_t index = 0;
  int64_t count = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
};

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
  // Used if the checkpoint has no tensor of the parameter's own name.
  std::optional<StackedPlace> stacked;
  // A convolution's taps for each channel, which the checkpoint holds as [rows, 1, columns].
  bool is_filter = false;
  // What the model computes with is the checkpoint's value plus this.
  float offset = 0;
  // Small, and decides too much to be rounded.
  bool stays_unquantized = false;
  // Of the saved adapter that inference runs beside this matrix. 0: it has none.
  int64_t adapter_rank = 0;
};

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
  // Each head's rows of `query` are followed by as many more, whose sigmoid multiplies its output.
  bool gated = false;
};

// Gated DeltaNet, as DeltaRule describes it. Its state is of one size for any length of sequence.
struct DeltaNetSpec {
  int64_t key_heads = 0;
  // A multiple of the key heads.
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  Activation activation = Activation::none;
  // The rows of both are the channels: all queries, all keys, all values.
  ProjectionSpec qkv;
  ParameterId filters = 0;
  ProjectionSpec gate;
  ProjectionSpec strength;
  ProjectionSpec step;
  ParameterId step_biases = 0;
  ParameterId log_rates = 0;
  NormSpec norm;
  ProjectionSpec output;
};

// down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x)).
struct DenseMlpSpec {
  Activation activation = Activation::none;
  std::optional<ProjectionSpec> gate;
  ProjectionSpec up;
  ProjectionSpec down;
};

// An expert that every token uses, times the sigmoid of a score of its own.
struct SharedExpertSpec {
  ProjectionSpec score;
  DenseMlpSpec mlp;
};

// A mixture of gated MLPs without biases, chosen as Route describes.
struct ExpertsSpec {
  ProjectionSpec router;
  int64_t chosen = 1;
  bool normalizes = false;
  // All of one width.
  std::vector<DenseMlpSpec> routed;
  std::optional<SharedExpertSpec> shared;
};

// x += mixer_output_norm(mixer(mixer_norm(x))), then likewise the MLP. Only a dense MLP may have an
// output norm.
struct LayerSpec {
  NormSpec mixer_norm;
  std::variant<AttentionSpec, DeltaNetSpec> mixer;
  NormSpec mixer_output_norm;
  NormSpec mlp_norm;
  std::variant<DenseMlpSpec, ExpertsSpec> mlp;
  NormSpec mlp_output_norm;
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
  // Multiplies what is looked up, but not a tied head.
  float embedding_scale = 1;
  // As in PyTorch's Embedding, looking this token up gives its row no gradient.
  std::optional<int64_t> padding_id;
  // Learned absolute positions: [context, hidden].
  std::optional<ParameterId> position_embedding;
  std::vector<RopeSpec> ropes;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  ParameterId head = 0;

  std::vector<Parameter> parameters;

  bool has_experts() const {
    return std::ranges::any_of(layers, [](const LayerSpec& layer) {
      return std::holds_alternative<ExpertsSpec>(layer.mlp);
    });
  }

  bool is_recurrent() const {
    return std::ranges::any_of(layers, [](const LayerSpec& layer) {
      return std::holds_alternative<DeltaNetSpec>(layer.mixer);
    });
  }
};

}  // namespace shardlm
