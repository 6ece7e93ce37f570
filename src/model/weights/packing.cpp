#include "model/weights/packing.h"

#include <algorithm>

#include "model/adapters/lora.h"
#include "model/parameters/float_rows.h"

namespace shardlm {
namespace {

class Loader {
 public:
  Loader(Queue& queue, const ParameterSource& source, TaskProgress& progress)
      : queue_(queue), source_(source), progress_(progress) {}

  void load(const Parameter& parameter, Range rows, const MatrixRows& target) {
    if (is_coded(target.matrix.shape.format)) {
      const auto read = [&](Range part, std::span<std::byte> words) {
        source_.read_coded_rows(parameter, part, words);
      };
      queue_.upload_coded_rows(read, rows, target.matrix, target.first_row);
      return progress_.add(rows.size() * parameter.columns);
    }
    constexpr int64_t piece_bytes = 4 * mebibyte;
    const int64_t row_bytes = parameter.columns * size_of(source_.dtype(parameter));
    const int64_t piece_rows = round_up(divide_up(piece_bytes, row_bytes), strip_rows);
    for (int64_t first = rows.begin; first < rows.end; first += piece_rows) {
      const Range piece{first, std::min(rows.end, first + piece_rows)};
      queue_.upload_rows(read(parameter, piece), target.matrix,
                         target.first_row + first - rows.begin);
      progress_.add(piece.size() * parameter.columns);
    }
  }

  void load(const Parameter& parameter, Range rows, const Tensor& target) {
    std::vector<float> stored(rows.size() * parameter.columns);
    read_float_rows(source_, parameter, rows, stored);
    for (int64_t column = 0; column < parameter.columns; ++column) {
      std::vector<float> values(rows.size());
      for (int64_t row = 0; row < rows.size(); ++row) {
        values[row] = stored[(row * parameter.columns) + column] + parameter.offset;
      }
      load(std::move(values), target.slice_rows({column, column + 1}));
    }
    progress_.add(std::ssize(stored));
  }

  void load(std::vector<float> values, const Tensor& target) {
    queue_.upload(Tensor::dense(values.data(), DType::f32, 1, std::ssize(values)), target);
  }

 private:
  Tensor read(const Parameter& parameter, Range rows) {
    const DType dtype = source_.dtype(parameter);
    const auto bytes = static_cast<size_t>(rows.size() * parameter.columns * size_of(dtype));
    staging_.resize(std::max(staging_.size(), bytes));
    source_.read_rows(parameter, rows, {staging_.data(), bytes});
    return Tensor::dense(staging_.data(), dtype, rows.size(), parameter.columns);
  }

  Queue& queue_;
  const ParameterSource& source_;
  TaskProgress& progress_;
  std::vector<std::byte> staging_;
};

Parameter parameter_of(const ModelSpec& spec, const PlacedRows& placement) {
  const Parameter& weight = spec.parameters.at(placement.parameter);
  if (placement.part == ParameterPart::values) return weight;
  const ParameterPart part = placement.part;
  const bool is_lookup = part == ParameterPart::lookup_a || part == ParameterPart::lookup_b;
  const LoraModule module = attached_module_of(weight, placement.adapter, is_lookup);
  return part == ParameterPart::adapter_a || part == ParameterPart::lookup_a ? module.a : module.b;
}

void load_placed(const ModelSpec& spec, const PlacedRows& placement, Loader& loader) {
  if (placement.rows.empty()) return;
  const Parameter parameter = parameter_of(spec, placement);
  std::visit([&](const auto& target) { loader.load(parameter, placement.rows, target); },
             placement.target);
}

}  // namespace

void pack_weights(Queue& queue, const ModelSpec& spec, const ParameterSource& source,
                  const WeightLayout& layout, const InputSizes& inputs,
                  const OnProgress& on_progress) {
  int64_t elements = 0;
  for (const PlacedRows& placement : layout.placements) {
    if (!placement.rows.empty())
      elements += placement.rows.size() * parameter_of(spec, placement).columns;
  }
  TaskProgress progress(on_progress, inputs.empty() ? loading_task : "Packing weights", elements);
  Loader loader(queue, source, progress);
  for (const auto& [matrices, target] : layout.column_scales) {
    const std::optional<ParameterId> norm = spec.final_norm.weight;
    if (const auto measured = inputs.find(target.row<float>(0)); measured != inputs.end()) {
      loader.load(column_scales_of_inputs(source, spec, matrices, measured->second), target);
    } else if (matrices.front() == spec.head && norm) {
      loader.load(column_scales_after_norm(source, spec.parameters.at(*norm)), target);
    } else {
      loader.load(column_scales_of_weights(source, spec, matrices), target);
    }
    progress.reach(0);
  }
  for (const PlacedRows& placement : layout.placements) {
    load_placed(spec, placement, loader);
  }
  queue.sync();
}

void repack_weights(Queue& queue, const ModelSpec& spec, const ParameterSource& source,
                    const WeightLayout& layout, const InputSizes& inputs,
                    const OnProgress& on_progress) {
  WeightLayout measured{.placements = layout.placements, .column_scales = layout.column_scales};
  std::erase_if(measured.column_scales, [&](const PlacedColumnScales& placed) {
    return !inputs.contains(placed.target.row<float>(0));
  });
  std::erase_if(measured.placements, [&](const PlacedRows& placed) {
    const auto* rows = std::get_if<MatrixRows>(&placed.target);
    return rows == nullptr || !inputs.contains(rows->matrix.column_scales);
  });
  pack_weights(queue, spec, source, measured, inputs, on_progress);
}

}  // namespace shardlm
