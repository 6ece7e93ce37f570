#include "model/weights/weight_layout.h"

#include <algorithm>

#include "base/error.h"
#include "device/arena.h"
#include "model/weights/arrangement.h"

namespace shardlm {
namespace {

// Consecutive slices of a stacked matrix that have one adapter, and their rows in it.
struct SliceGroup {
  std::vector<ProjectionRows> slices;
  Range outputs;
  int64_t rank = 0;
};

class PackedPlacer final : public WeightPlacer {
 public:
  PackedPlacer(const ModelSpec& spec, WeightFormat format, Arena& arena, WeightLayout& layout,
               bool fuses_gates)
      : spec_(spec), format_(format), arena_(arena), layout_(layout), fuses_gates_(fuses_gates) {}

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
    const auto differ = [&](const ProjectionRows& one, const ProjectionRows& next) {
      return format_of(one.projection.weight) != format_of(next.projection.weight);
    };
    Projection stacked{.bias = place_biases(slices),
                       .terms = place_terms(slices),
                       .lookup_terms = place_lookup_terms(slices[0]),
                       .column_order = weight_of(slices[0]).column_order};
    for (std::span rest = slices; !rest.empty();) {
      const auto last = std::ranges::adjacent_find(rest, differ);
      const std::span run = last == rest.end() ? rest : std::span(rest.begin(), last + 1);
      const bool fuses_gate = gated && run.size() == slices.size() && can_fuse_gate(slices);
      stacked.matrices.push_back(place_matrix(run, fuses_gate, place_column_scales(run)));
      rest = rest.subspan(run.size());
    }
    return stacked;
  }

  std::vector<Projection> stack_pairs(std::span<const ProjectionRows> slices) override {
    // Enough to tell which columns are small.
    constexpr size_t sampled_slices = 16;
    const float* column_scales =
        place_column_scales(slices.first(std::min(sampled_slices, slices.size())));
    bool are_alike = true;
    for (size_t first = 0; first < slices.size(); first += 2) {
      are_alike &= format_of(slices[first].projection.weight) ==
                   format_of(slices[first + 1].projection.weight);
    }
    const bool gated = can_fuse_gate(slices);
    std::vector<Projection> pairs;
    for (size_t first = 0; first < slices.size(); first += 2) {
      const std::span pair = slices.subspan(first, 2);
      Projection& placed = pairs.emplace_back();
      if (are_alike) {
        placed.matrices = {place_matrix(pair, gated, column_scales)};
      } else {
        placed.matrices = {place_matrix(pair.first(1), false, column_scales),
                           place_matrix(pair.last(1), false, column_scales)};
      }
      placed.bias = place_biases(pair);
      placed.terms = place_terms(pair);
    }
    return pairs;
  }

 private:
  LowRankTerms place_terms(std::span<const ProjectionRows> slices) {
    LowRankTerms terms;
    for (const AdapterId adapter : spec_.adapters) {
      const std::vector<SliceGroup> groups = adapted_groups(slices, adapter);
      if (!groups.empty()) terms.emplace(adapter, place_term(groups, adapter));
    }
    return terms;
  }

  LowRankTerm place_term(std::span<const SliceGroup> groups, AdapterId adapter) {
    int64_t inputs = 0;
    for (const SliceGroup& group : groups) {
      inputs += group.rank;
    }
    LowRankTerm term{.a = take_factor(inputs, weight_of(groups[0].slices[0]).columns)};
    int64_t input = 0;
    for (const SliceGroup& group : groups) {
      layout_.placements.push_back({group.slices[0].projection.weight,
                                    {0, group.rank},
                                    MatrixRows{term.a, input},
                                    ParameterPart::adapter_a,
                                    adapter});
      term.parts.push_back({place_b(group, adapter), {input, input + group.rank}, group.outputs});
      input += group.rank;
    }
    return term;
  }

  LowRankTerms place_lookup_terms(const ProjectionRows& table) {
    LowRankTerms terms;
    const Range columns{0, weight_of(table).columns};
    const ParameterId weight = table.projection.weight;
    for (const auto& [adapter, factors] : weight_of(table).adapters) {
      const int64_t rank = factors.lookup_rank;
      if (rank == 0 || table.rows.empty()) continue;
      const Matrix a = take_factor(table.rows.size(), rank);
      const Matrix b = take_factor(columns.size(), rank);
      layout_.placements.push_back(
          {weight, table.rows, MatrixRows{a}, ParameterPart::lookup_a, adapter});
      layout_.placements.push_back(
          {weight, columns, MatrixRows{b}, ParameterPart::lookup_b, adapter});
      terms[adapter] = {a, {{b, {0, rank}, columns}}};
    }
    return terms;
  }

  bool can_fuse_gate(std::span<const ProjectionRows> slices) const {
    return fuses_gates_ && std::ranges::all_of(slices, [&](const ProjectionRows& slice) {
             return weight_of(slice).adapters.empty();
           });
  }

  const Parameter& weight_of(const ProjectionRows& slice) const {
    return spec_.parameters.at(slice.projection.weight);
  }

  // An adapter is a few hundredths of the weights, so quantizing it would save little.
  Matrix take_factor(int64_t rows, int64_t columns) {
    const bool is_wide = activation_dtype(format_) == DType::f32;
    const MatrixShape shape{rows, columns, is_wide ? WeightFormat::f32 : WeightFormat::bf16};
    return {shape, arena_.take(shape.bytes())};
  }

  // The slices of a fused tensor share an adapter, and so do those of one matrix.
  std::vector<SliceGroup> adapted_groups(std::span<const ProjectionRows> slices,
                                         AdapterId adapter) const {
    std::vector<SliceGroup> groups;
    int64_t row = 0;
    for (const ProjectionRows& slice : slices) {
      const Parameter& weight = weight_of(slice);
      const AttachedFactors factors = weight.factors_of(adapter);
      if (factors.rank > 0 && !slice.rows.empty()) {
        if (groups.empty() || groups.back().outputs.end != row ||
            (weight_of(groups.back().slices.front()).name != weight.name && !factors.shares_a)) {
          groups.push_back({.outputs = {row, row}, .rank = factors.rank});
        }
        groups.back().slices.push_back(slice);
        groups.back().outputs.end += slice.rows.size();
      }
      row += slice.rows.size();
    }
    return groups;
  }

  Matrix place_b(const SliceGroup& group, AdapterId adapter) {
    const Matrix b = take_factor(group.outputs.size(), group.rank);
    int64_t row = 0;
    for (const ProjectionRows& slice : group.slices) {
      const int64_t first = weight_of(slice).first_row;
      layout_.placements.push_back({slice.projection.weight,
                                    {first + slice.rows.begin, first + slice.rows.end},
                                    MatrixRows{b, row},
                                    ParameterPart::adapter_b,
                                    adapter});
      row += slice.rows.size();
    }
    return b;
  }

  static int64_t count_rows(std::span<const ProjectionRows> slices) {
    int64_t rows = 0;
    for (const ProjectionRows& slice : slices) {
      rows += slice.rows.size();
    }
    return rows;
  }

  Matrix place_matrix(std::span<const ProjectionRows> slices, bool gated,
                      const float* column_scales) {
    const MatrixShape shape{count_rows(slices) / (gated ? 2 : 1), weight_of(slices[0]).columns,
                            format_of(slices[0].projection.weight), gated};
    const Matrix matrix{shape, arena_.take(shape.bytes()), column_scales};
    int64_t row = 0;
    for (const auto& [projection, rows] : slices) {
      layout_.placements.push_back({projection.weight, rows, MatrixRows{matrix, row}});
      row += rows.size();
    }
    return matrix;
  }

  // A slice with no bias gets zeros, unless none has one.
  Tensor place_biases(std::span<const ProjectionRows> slices) {
    const auto has_bias = [](const ProjectionRows& slice) {
      return slice.projection.bias.has_value();
    };
    if (std::ranges::none_of(slices, has_bias)) return {};
    const Tensor biases = arena_.take(DType::f32, 1, count_rows(slices));
    int64_t row = 0;
    for (const auto& [projection, rows] : slices) {
      if (projection.bias && biases.data != nullptr) {
        layout_.placements.push_back(
            {*projection.bias, rows, biases.slice_columns({row, row + rows.size()})});
      }
      row += rows.size();
    }
    return biases;
  }

  const float* place_column_scales(std::span<const ProjectionRows> slices) {
    const ParameterId first = slices.front().projection.weight;
    const WeightFormat format = format_of(first);
    const int64_t columns = weight_of(slices[0]).columns;
    const bool is_table = first == spec_.embedding || weight_of(slices[0]).is_table;
    const bool gains = first == spec_.head ? traits_of(format).input == InputRounding::mixed_blocks
                                           : has_column_scales(format) && !is_table;
    if (!gains) return nullptr;
    PlacedColumnScales& placed = layout_.column_scales.emplace_back();
    for (const ProjectionRows& slice : slices) {
      placed.matrices.push_back(slice.projection.weight);
    }
    // Which slices there are depends on the rank, and the column scales must not.
    std::ranges::sort(placed.matrices);
    const auto repeats = std::ranges::unique(placed.matrices);
    placed.matrices.erase(repeats.begin(), repeats.end());
    placed.target = arena_.take(DType::f32, 1, columns);
    return placed.target.row<float>(0);
  }

  WeightFormat format_of(ParameterId matrix) const {
    return format_in_model(spec_, format_, matrix);
  }

  const ModelSpec& spec_;
  WeightFormat format_;
  Arena& arena_;
  WeightLayout& layout_;
  bool fuses_gates_;
};

}  // namespace

WeightFormat format_in_model(const ModelSpec& spec, WeightFormat format, ParameterId matrix) {
  if (const auto own = spec.parameters.at(matrix).format) return *own;
  // These lose the most by quantization.
  if (is_quantized(format) &&
      (matrix == spec.position_embedding || spec.parameters.at(matrix).stays_unquantized)) {
    return WeightFormat::bf16;
  }
  return matrix == spec.head && code_bits(format) < 6 ? WeightFormat::q6 : format;
}

std::unique_ptr<WeightPlacer> ungated_placer(const ModelSpec& spec, WeightFormat format,
                                             Arena& arena, WeightLayout& layout) {
  return std::make_unique<PackedPlacer>(spec, format, arena, layout, /*fuses_gates=*/false);
}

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
      .kv_dtype = spec.kv_dtype.value_or(activation_dtype(format)),
      .rank = partition.rank,
      .layer_range = partition.of_layers(std::ssize(spec.layers), spec.first_lending_layer())
                         .share(partition.stage)};
  Arena arena(memory);
  PackedPlacer placer(spec, format, arena, layout, /*fuses_gates=*/true);
  const Arranger arranger(spec.parameters, partition, placer);
  if (partition.stage == 0) layout.outer = arrange_outer(spec, arranger);
  for (int64_t layer = layout.layer_range.begin; layer < layout.layer_range.end; ++layer) {
    layout.layers.push_back(spec.layers[layer].arrange(arranger));
  }
  if (partition.stage == 0 && spec.prediction_head) {
    layout.prediction_head = spec.prediction_head->arrange(arranger, std::ssize(spec.layers));
  }
  if (partition.stage == 0 && spec.assistant) {
    layout.assistant = spec.assistant->arrange(arranger, std::ssize(spec.layers));
  }
  layout.bytes = arena.used_bytes();
  return layout;
}

}  // namespace shardlm
