// A parameter's rows in f32, whatever type its source has.
#pragma once

#include <span>
#include <vector>

#include "model/parameters/parameter_source.h"

namespace shardlm {

inline void read_float_rows(const ParameterSource& source, const Parameter& parameter, Range rows,
                            std::span<float> target) {
  const DType dtype = source.dtype(parameter);
  if (dtype == DType::f32) {
    source.read_rows(parameter, rows, std::as_writable_bytes(target));
    return;
  }
  std::vector<std::byte> stored(target.size() * static_cast<size_t>(size_of(dtype)));
  source.read_rows(parameter, rows, stored);
  widen(dtype, stored.data(), target);
}

}  // namespace shardlm
