#include "model/weights/weight_layout.h"

#include <algorithm>

#include "device/arena.h"
#include "model/weights/arrangement.h"

namespace shardlm {
namespace {

// Consecutive slices of a stacked matrix that have one adapter, and their rows in it.
struct SliceGroup {
  std::vector<ProjectionRows> slices;
  Range outputs;
};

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
    Projection stacked = stack_unscaled(slices, gated && !is_adapted(slices));
    stacked.matrix.column_scales = place_column_scales(slices, stacked.matrix.shape);
    place_slices(slices, stacked);
    return stacked;
  }

  std::vector<Matrix> stack_pairs(std::span<const ProjectionRows> slices) override {
    // Enough to tell which columns are small.
    constexpr size_t sampled_slices = 16;
    const bool gated = !is_adapted(slices);
    std::vector<Matrix> matrices;
    for (size_t first = 0; first < slices.size(); first += 2) {
      Projection pair = stack_unscaled(slices.subspan(first, 2), gated);
      pair.matrix.column_scales =
          first > 0 ? matrices.front().column_scales
                    : place_column_scales(slices.first(std::min(sampled_slices, slices.size())),
                                          pair.matrix.shape);
      place_slices(slices.subspan(first, 2), pair);
      matrices.push_back(pair.matrix);
    }
    return matrices;
  }

  LowRankTerm place_term(std::span<const ProjectionRows> slices) override {
    const std::vector<SliceGroup> groups = adapted_groups(slices);
    if (groups.empty()) return {};
    int64_t inputs = 0;
    for (const SliceGroup& group : groups) {
      inputs += weight_of(group.slices[0]).adapter_rank;
    }
    LowRankTerm term{.a = take_factor(inputs, weight_of(slices[0]).columns)};
    int64_t input = 0;
    for (const SliceGroup& group : groups) {
      const int64_t rank = weight_of(group.slices[0]).adapter_rank;
      layout_.placements.push_back({group.slices[0].projection.weight,
                                    {0, rank},
                                    MatrixRows{term.a, input},
                                    ParameterPart::adapter_a});
      term.parts.push_back({place_b(group), {input, input + rank}, group.outputs});
      input += rank;
    }
    return term;
  }

 private:
  bool is_adapted(std::span<const ProjectionRows> slices) const {
    return std::ranges::any_of(
        slices, [&](const ProjectionRows& slice) { return weight_of(slice).adapter_rank > 0; });
  }

  const Parameter& weight_of(const ProjectionRows& slice) const {
    return spec_.parameters.at(slice.projection.weight);
  }

  // An adapter is a few hundredths of the weights, so quantizing it would save little.
  Matrix take_factor(int64_t rows, int64_t columns) {
    const MatrixShape shape{rows, columns, is_quantized(format_) ? WeightFormat::bf16 : format_};
    return {shape, arena_.take(shape.bytes())};
  }

  // The slices of a fused tensor share an adapter, and so do those of one matrix.
  std::vector<SliceGroup> adapted_groups(std::span<const ProjectionRows> slices) const {
    std::vector<SliceGroup> groups;
    int64_t row = 0;
    for (const ProjectionRows& slice : slices) {
      const Parameter& weight = weight_of(slice);
      if (weight.adapter_rank > 0 && !slice.rows.empty()) {
        if (groups.empty() || groups.back().outputs.end != row ||
            weight_of(groups.back().slices.front()).name != weight.name) {
          groups.push_back({.outputs = {row, row}});
        }
        groups.back().slices.push_back(slice);
        groups.back().outputs.end += slice.rows.size();
      }
      row += slice.rows.size();
    }
    return groups;
  }

  Matrix place_b(const SliceGroup& group) {
    const Matrix b = take_factor(group.outputs.size(), weight_of(group.slices[0]).adapter_rank);
    int64_t row = 0;
    for (const ProjectionRows& slice : group.slices) {
      const int64_t first = weight_of(slice).first_row;
      layout_.placements.push_back({slice.projection.weight,
                                    {first + slice.rows.begin, first + slice.rows.end},
                                    MatrixRows{b, row},
                                    ParameterPart::adapter_b});
      row += slice.rows.size();
    }
    return b;
  }

  // A slice with no bias gets zeros.
  Projection stack_unscaled(std::span<const ProjectionRows> slices, bool gated) {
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
  const float* place_column_scales(std::span<const ProjectionRows> slices,
                                   const MatrixShape& shape) {
    const ParameterId first = slices.front().projection.weight;
    if (first == spec_.head && is_quantized(shape.format) && spec_.final_norm.weight) {
      layout_.head_column_scales = arena_.take(DType::f32, 1, shape.columns);
      return layout_.head_column_scales.row<float>(0);
    }
    if (shape.format != WeightFormat::q4 || first == spec_.embedding) return nullptr;
    PlacedColumnScales& placed = layout_.column_scales.emplace_back();
    for (const ProjectionRows& slice : slices) {
      placed.matrices.push_back(slice.projection.weight);
    }
    // Which slices there are depends on the rank, and the column scales must not.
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
