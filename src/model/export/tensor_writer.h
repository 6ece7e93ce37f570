// Puts parameters back into the tensors that a checkpoint has: fused, stacked and transposed.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "formats/weights/safetensors.h"
#include "formats/weights/safetensors_writer.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

struct SavedTensor {
  TensorHeader header;
  // One parameter, or the slices of a fused tensor in order.
  std::vector<Parameter> parts;
  // The parts have one shape, and stand side by side: all their first columns, then all their
  // second ones, and so on.
  bool interleaves_columns = false;
  // With no parts, the tensor whose bytes it has.
  std::optional<StoredTensor> original;
  // Where the rows of parts that stand side by side go.
  Interleaving row_order;
  // The parts go to their StackedPlace, and are in the order of their experts.
  bool is_stack = false;
  // Of a tensor that has neither parts nor an original.
  std::function<void(SafetensorsWriter&)> write;
};

// `dtype` is f32 or bf16, and `prefix` goes before each name.
std::vector<SavedTensor> lay_out_tensors(std::span<const Parameter> parameters, DType dtype,
                                         std::string_view prefix = "");

// The hash's integers and the table's shards, which are read only as they are written.
std::vector<SavedTensor> lay_out_ngram_table(const NgramTable& table);

void write_tensor(const SavedTensor& tensor, const ParameterSource& source,
                  SafetensorsWriter& writer);

}  // namespace shardlm
