#include "model/weight_layout.h"

#include "device/arena.h"
#include "model/arrangement.h"

namespace shardlm {
namespace {

class PackedPlacer final : public WeightPlacer {
 public:
  PackedPlacer(const ModelSpec& spec, WeightFormat format, Arena& arena, WeightLayout& layout)
      : spec_(spec), format_(format), arena_(arena), layout_(layout) {}

  Tensor place_vector(ParameterId parameter) override {
    const Tensor vector = arena_.take(DType::f32, 1, spec_.parameters.at(parameter).rows);
    layout_.placements.push_back({parameter, {0, vector.columns}, vector});
    return vector;
  }

  // A slice with no bias gets zeros.
  Projection stack(std::span<const ProjectionRows> slices, bool gated) override {
    int64_t rows = 0;
    bool has_bias = false;
    for (const ProjectionRows& slice : slices) {
      rows += slice.rows.size();
      has_bias = has_bias || slice.projection.bias.has_value();
    }
    const ParameterId first = slices.front().projection.weight;
    const MatrixShape shape{gated ? rows / 2 : rows, spec_.parameters.at(first).columns,
                            format_of(first), gated};
    Projection stacked{.matrix = {shape, arena_.take(shape.bytes())}};
    stacked.matrix.balance = place_balance(slices, shape);
    if (has_bias) stacked.bias = arena_.take(DType::f32, 1, rows);

    int64_t row = 0;
    for (const auto& [projection, own_rows] : slices) {
      layout_.placements.push_back({projection.weight, own_rows, MatrixRows{stacked.matrix, row}});
      if (projection.bias && stacked.bias.data != nullptr) {
        layout_.placements.push_back(
            {*projection.bias, own_rows, stacked.bias.slice_columns({row, row + own_rows.size()})});
      }
      row += own_rows.size();
    }
    return stacked;
  }

 private:
  // Other matrices are fine enough in q8 without one.
  const float* place_balance(std::span<const ProjectionRows> slices, const MatrixShape& shape) {
    const ParameterId first = slices.front().projection.weight;
    if (first == spec_.head && is_quantized(shape.format) && spec_.final_norm.weight) {
      layout_.head_balance = arena_.take(DType::f32, 1, shape.columns);
      return layout_.head_balance.row<float>(0);
    }
    if (shape.format != WeightFormat::q4 || first == spec_.embedding) return nullptr;
    PlacedBalance& placed = layout_.balances.emplace_back();
    for (const ProjectionRows& slice : slices) {
      placed.matrices.push_back(slice.projection.weight);
    }
    placed.target = arena_.take(DType::f32, 1, shape.columns);
    return placed.target.row<float>(0);
  }

  // These two lose the most by quantization.
  WeightFormat format_of(ParameterId matrix) const {
    if (is_quantized(format_) && matrix == spec_.position_embedding) return WeightFormat::bf16;
    return format_ == WeightFormat::q4 && matrix == spec_.head ? WeightFormat::q6 : format_;
  }

  const ModelSpec& spec_;
  WeightFormat format_;
  Arena& arena_;
  WeightLayout& layout_;
};

}  // namespace

WeightLayout lay_out_weights(const ModelSpec& spec, WeightFormat format, const Partition& partition,
                             std::byte* memory) {
  WeightLayout layout{
      .format = format,
      .layer_range = partition.of_layers(std::ssize(spec.layers)).share(partition.stage)};
  Arena arena(memory);
  PackedPlacer placer(spec, format, arena, layout);
  if (partition.stage == 0) layout.outer = arrange_outer(spec, partition, placer);
  for (int64_t layer = layout.layer_range.begin; layer < layout.layer_range.end; ++layer) {
    layout.layers.push_back(arrange_layer(spec, spec.layers[layer], partition, placer));
  }
  layout.bytes = arena.used_bytes();
  return layout;
}

}  // namespace shardlm
