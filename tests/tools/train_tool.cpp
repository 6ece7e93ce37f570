// train_tool MODEL FORMAT OUTPUT
// Saves, as a model in f32, the values that inference gives the weights in a quantized format.
#include <cstring>
#include <iostream>
#include <map>

#include "device/cpu/cpu_device.h"
#include "infer/weight_loading.h"
#include "model/export/export.h"
#include "model/families/family.h"
#include "model/parameters/float_rows.h"
#include "model/parameters/ngram_tables.h"

namespace shardlm {
namespace {

// Looks each row up as an embedding's, which shares nothing with training's way of widening them.
class Dequantized final : public ParameterSource {
 public:
  Dequantized(Queue& queue, const ModelSpec& spec, const ParameterSource& stored,
              const WeightLayout& layout)
      : stored_(stored) {
    for (const PlacedRows& placed : layout.placements) {
      const auto* target = std::get_if<MatrixRows>(&placed.target);
      if (target == nullptr) continue;
      const Parameter& parameter = spec.parameters.at(placed.parameter);
      std::vector<float>& values = values_[{parameter.name, parameter.first_row}];
      values.resize(parameter.rows * parameter.columns);
      const Tensor all =
          Tensor::dense(values.data(), DType::f32, parameter.rows, parameter.columns);
      look_up(queue, *target, all.slice_rows(placed.rows));
    }
  }

  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const auto found = values_.find({parameter.name, parameter.first_row});
    if (found == values_.end()) {
      read_float_rows(stored_, parameter, rows,
                      {reinterpret_cast<float*>(target.data()), target.size() / sizeof(float)});
    } else {
      std::memcpy(target.data(), &found->second[rows.begin * parameter.columns], target.size());
    }
  }

 private:
  // A gated matrix is read as a plain one whose strips alternate.
  static void look_up(Queue& queue, const MatrixRows& place, const Tensor& output) {
    const MatrixShape shape = place.matrix.shape;
    std::vector<int32_t> ids;
    for (int64_t row = place.first_row; row < place.first_row + output.rows; ++row) {
      const int64_t own = row % shape.outputs;
      const int64_t strip = (own / strip_rows * (shape.gated ? 2 : 1)) + (row / shape.outputs);
      ids.push_back(static_cast<int32_t>((strip * strip_rows) + (own % strip_rows)));
    }
    Matrix table = place.matrix;
    table.shape = {shape.padded_rows(), shape.columns, shape.format};
    queue.run(Embed{.table = table,
                    .ids = Tensor::dense(ids.data(), DType::i32, 1, output.rows),
                    .output = output});
  }

  const ParameterSource& stored_;
  std::map<std::pair<std::string, int64_t>, std::vector<float>> values_;
};

void save_dequantized(const std::vector<std::string>& arguments) {
  const std::string& folder = arguments.at(1);
  const WeightFormat format = *std::ranges::find_if(
      model_formats, [&](WeightFormat each) { return name_of(each) == arguments.at(2); });
  ModelSpec spec = read_model_spec(folder);
  open_ngram_tables(folder, spec);
  const auto stored = open_checkpoint(folder, spec);
  const auto device = open_cpu_device({});
  const auto queue = device->create_queue();
  const auto alone = single_communicator();
  const auto link = link_ranks(*alone, *device, *queue);
  const ResidentWeights weights =
      load_weights({*device, *queue, *alone, *alone, *link, {}}, spec, *stored, format, nullptr);
  export_model({.base_folder = folder, .base_name = folder, .output = arguments.at(3)}, spec,
               Dequantized(*queue, spec, *stored, weights.layout()), DType::f32);
}

}  // namespace
}  // namespace shardlm

int main(int count, char** arguments) {
  try {
    shardlm::save_dequantized({arguments, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
