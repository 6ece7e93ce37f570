// A matrix of 8-bit floats (E4M3), or a stack of them, with a scale for each block. Blocks at a
// matrix's far edges may be partial.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "formats/weights/quantization.h"
#include "formats/weights/safetensors.h"

namespace shardlm {

constexpr std::string_view fp8_dtype_name = "F8_E4M3";
// A tensor's scales have its name with this at the end.
constexpr std::string_view fp8_scales_suffix = "_scale_inv";

// `target` gets each of those E4M3 values times the scale.
void widen_fp8(std::span<const std::byte> values, float scale, float* target);

// Both tensors must outlive it.
struct Fp8Tensor {
  const StoredTensor& values;
  const StoredTensor& scales;
  ScaleBlock block;

  // What `scales` must be like for read_rows.
  std::vector<int64_t> expected_scales_shape() const;
  // The other choice, for a tensor that is all one block: a scalar.
  bool has_one_scale() const;
  bool has_readable_scales() const;

  // Each value times its scale, in f32. Rows count through the whole stack, and must be of one
  // matrix.
  void read_rows(Range rows, std::span<std::byte> target) const;
};

}  // namespace shardlm
