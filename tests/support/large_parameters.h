// Random weights so large that every matrix moves the logits.
#pragma once

#include "model/parameters/float_rows.h"

namespace shardlm {

class LargeParameters final : public ParameterSource {
 public:
  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }

  void read_rows(const Parameter& parameter, Range rows,
                 std::span<std::byte> target) const override {
    const std::span values(reinterpret_cast<float*>(target.data()), target.size() / sizeof(float));
    read_float_rows(*small_, parameter, rows, values);
    for (float& value : values) {
      value *= parameter.is_vector && parameter.name.ends_with("weight") ? 1 : 12;
    }
  }

 private:
  std::unique_ptr<ParameterSource> small_ = random_parameters(DType::f32);
};

}  // namespace shardlm
