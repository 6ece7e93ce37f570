// Where parameters' values come from: a checkpoint, or a seeded generator.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "base/dtype.h"
#include "base/error.h"
#include "base/integers.h"
#include "model/spec.h"

namespace shardlm {

class ParameterSource {
 public:
  virtual ~ParameterSource() = default;

  // f32, f16 or bf16.
  virtual DType dtype(const Parameter& parameter) const = 0;

  // Fills `target` with exactly those rows, dense and in dtype(parameter), however the tensor is
  // transposed or fused. It reads little more than that, and maps nothing.
  virtual void read_rows(const Parameter& parameter, Range rows,
                         std::span<std::byte> target) const = 0;

  // Likewise in the parameter's own format, if that is coded. Several threads may call it at once.
  virtual void read_coded_rows(const Parameter& /*parameter*/, Range /*rows*/,
                               std::span<std::byte> /*target*/) const {
    invariant(false, "only a checkpoint's own parameters have coded formats");
  }
};

// Opens a folder's safetensors or a GGUF file, and throws InputError unless they hold every
// parameter of `spec` in its shape.
std::unique_ptr<ParameterSource> open_checkpoint(const std::filesystem::path& folder,
                                                 const ModelSpec& spec);

// Likewise for the parameters of spec.prediction_head alone.
std::unique_ptr<ParameterSource> open_prediction_head(const std::filesystem::path& folder,
                                                      const ModelSpec& spec);

// Likewise for those of spec.assistant, whose checkpoint is in that folder.
std::unique_ptr<ParameterSource> open_assistant(const std::filesystem::path& folder,
                                                const ModelSpec& spec);

// The drafter's parameters come from the second, and all others from the first.
std::unique_ptr<ParameterSource> with_prediction_head(std::unique_ptr<ParameterSource> model,
                                                      std::unique_ptr<ParameterSource> head);

// Values of a realistic size, the same whichever rows are asked for, at the speed of a copy.
std::unique_ptr<ParameterSource> random_parameters(DType dtype);

}  // namespace shardlm
