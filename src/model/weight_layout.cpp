#include "model/weight_layout.h"

#include <algorithm>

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

  // Loading adds it.
  float offset_left(ParameterId /*parameter*/) const override { return 0; }

  Tensor place_rows(ParameterId parameter, std::span<const Range> rows) override {
    int64_t count = 0;
    for (const Range range : rows) {
      count += range.size();
    }
    const Tensor placed = arena_.take(DType::f32, spec_.parameters.at(parameter).columns, count);
    if (placed.data == nullptr) return placed;
    int64_t row = 0;
    for (const Range range : rows) {
      layout_.placements.push_back(
          {parameter, range, placed.slice_columns({row, row + range.size()})});
      row += range.size();
    }
    return placed;
  }

  Projection stack(std::span<const ProjectionRows> slices, bool gated) override {
    Projection stacked = stack_without_balance(slices, gated);
    stacked.matrix.balance = place_balance(slices, stacked.matrix.shape);
    place_slices(slices, stacked);
    return stacked;
  }

  std::vector<Matrix> stack_pairs(std::span<const ProjectionRows> slices) override {
    // Enough to tell which columns are small.
    constexpr size_t sampled_slices = 16;
    std::vector<Matrix> matrices;
    for (size_t first = 0; first < slices.size(); first += 2) {
      Projection pair = stack_without_balance(slices.subspan(first, 2), /*gated=*/true);
      pair.matrix.balance =
          first > 0 ? matrices.front().balance
                    : place_balance(slices.first(std::min(sampled_slices, slices.size())),
                                    pair.matrix.shape);
      place_slices(slices.subspan(first, 2), pair);
      matrices.push_back(pair.matrix);
    }
    return matrices;
  }

 private:
  // A slice with no bias gets zeros.
  Projection stack_without_balance(std::span<const ProjectionRows> slices, bool gated) {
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
    if (has_bias) stacked.bias = arena_.take(DType::f32, 1, rows);
    return stacked;
  }

  void place_slices(std::span<const ProjectionRows> slices, const Projection& stacked) {
    int64_t row = 0;
    for (const auto& [projection, own_rows] : slices) {
      layout_.placements.push_back({projection.weight, own_rows, MatrixRows{stacked.matrix, row}});
      if (projection.bias && stacked.bias.data != nullptr) {
        layout_.placements.push_back(
            {*projection.bias, own_rows, stacked.bias.slice_columns({row, row + own_rows.size()})});
      }
      row += own_rows.size();
    }
  }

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
    // Which slices there are depends on the rank, and the balance must not.
    std::ranges::sort(placed.matrices);
    const auto repeats = std::ranges::unique(placed.matrices);
    placed.matrices.erase(repeats.begin(), repeats.end());
    placed.target = arena_.take(DType::f32, 1, shape.columns);
    return placed.target.row<float>(0);
  }

  // These lose the most by quantization.
  WeightFormat format_of(ParameterId matrix) const {
    if (is_quantized(format_) &&
        (matrix == spec_.position_embedding || spec_.parameters.at(matrix).stays_unquantized)) {
      return WeightFormat::bf16;
    }
    return format_ == WeightFormat::q4 && matrix == spec_.head ? WeightFormat::q6 : format_;
  }

  const ModelSpec& spec_;
  WeightFormat format_;
  Arena& arena_;
  WeightLayout& layout_;
};

}  // namespace

const AttentionWeights* WeightLayout::first_attention() const {
  for (const LayerWeights& layer : layers) {
    if (const auto* attention = std::get_if<AttentionWeights>(&layer.mixer)) return attention;
  }
  return nullptr;
}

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
