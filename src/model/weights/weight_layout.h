// Decides which rows of each parameter a rank holds, and where in one block of memory.
#pragma once

#include <array>
#include <optional>
#include <variant>
#include <vector>

#include "device/arena.h"
#include "model/partition.h"
#include "model/weights/weights.h"

namespace shardlm {

// Those that a whole model can be asked for in, the widest first.
inline constexpr std::array model_formats{WeightFormat::f32, WeightFormat::bf16, WeightFormat::q8,
                                          WeightFormat::q6, WeightFormat::q4};

// In q8, only the head gains by them.
constexpr bool has_column_scales(WeightFormat format) {
  return format == WeightFormat::q6 || format == WeightFormat::q4;
}

struct MatrixRows {
  Matrix matrix;
  int64_t first_row = 0;
};

// A parameter itself, or a factor of one of its adapters.
enum class ParameterPart { values, adapter_a, adapter_b, lookup_a, lookup_b };

// Rows of a parameter, and their place: in a matrix, or as the columns of an f32 tensor.
struct PlacedRows {
  ParameterId parameter = 0;
  Range rows;
  std::variant<MatrixRows, Tensor> target;
  ParameterPart part = ParameterPart::values;
  // Whose factor it is.
  AdapterId adapter = 0;
};

// The Matrix::column_scales of these parameters, which are stacked.
struct PlacedColumnScales {
  std::vector<ParameterId> matrices;
  Tensor target;
};

struct WeightLayout {
  // That of the matrices with none of their own.
  WeightFormat format = WeightFormat::f32;
  DType kv_dtype = DType::f32;
  // Among the ranks of its stage.
  int rank = 0;
  // These three are empty after the first stage.
  OuterWeights outer;
  std::optional<PredictionHeadWeights> prediction_head;
  std::optional<AssistantWeights> assistant;
  // The stage's layers, which may be none.
  Range layer_range;
  std::vector<LayerWeights> layers;
  std::vector<PlacedRows> placements;
  std::vector<PlacedColumnScales> column_scales;
  int64_t bytes = 0;

  // Null if the stage has none.
  const AttentionWeights* first_attention() const;
};

// What a matrix is held in, in a model of that format.
WeightFormat format_in_model(const ModelSpec& spec, WeightFormat format, ParameterId matrix);

// Places weights as lay_out_weights does, and lists them in `layout`, but fuses no gate. Training
// needs a gate's rows apart.
std::unique_ptr<WeightPlacer> ungated_placer(const ModelSpec& spec, WeightFormat format,
                                             Arena& arena, WeightLayout& layout);

// With null `memory` the views point nowhere, which is enough to learn shapes and sizes.
WeightLayout lay_out_weights(const ModelSpec& spec, WeightFormat format, const Partition& partition,
                             std::byte* memory = nullptr);

}  // namespace shardlm
