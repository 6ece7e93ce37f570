// A matrix that is too large to load, and whose rows are looked up where they are stored.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "formats/weights/safetensors.h"

namespace shardlm {

class RowTable {
 public:
  struct Request {
    int64_t row = 0;
    float* target = nullptr;
  };

  virtual ~RowTable() = default;

  // Rows that are not in memory are read together. Throws InputError if a file fails.
  virtual void look_up(std::span<const Request> requests) const = 0;

  // These two are for making a copy: f32, f16 or bf16, and some rows in that type.
  virtual DType dtype() const = 0;
  virtual void read_rows(Range rows, std::span<std::byte> target) const = 0;
};

// Maps matrices of one type and width that stand one below another. FP8 values are multiplied by
// `fp8_scale`, and copied as bf16.
std::unique_ptr<RowTable> map_row_table(std::vector<StoredTensor> parts, float fp8_scale);

}  // namespace shardlm
