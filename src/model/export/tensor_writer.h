// Puts parameters back into the tensors that a checkpoint has: fused, and transposed.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "formats/weights/safetensors_writer.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

struct SavedTensor {
  TensorHeader header;
  // One parameter, or the slices of a fused tensor in order.
  std::vector<Parameter> parts;
};

// `dtype` is f32 or bf16, and `prefix` goes before each name.
std::vector<SavedTensor> lay_out_tensors(std::span<const Parameter> parameters, DType dtype,
                                         std::string_view prefix = "");

void write_tensor(const SavedTensor& tensor, const ParameterSource& source,
                  SafetensorsWriter& writer);

}  // namespace shardlm
