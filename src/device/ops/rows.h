// Kernels that look up, copy and add rows.
#pragma once

#include <span>

#include "device/storage.h"
#include "device/tensor.h"

namespace shardlm {

// output[t] = table[ids[t] - first_id], or zeros where the table has no such row.
struct Embed {
  static constexpr const char* name = "embed";
  Matrix table;
  int64_t first_id = 0;
  Tensor ids;  // i32 [1, tokens]
  // Adds to the output instead of replacing it.
  bool accumulate = false;
  Tensor output;  // [tokens, table columns]
};

// output[r] = input[indices[r]]
struct SelectRows {
  static constexpr const char* name = "select rows";
  Tensor input;    // narrow
  Tensor indices;  // i32 [1, output rows]
  Tensor output;   // narrow
};

// output[r] = table[indices[r]], or with `accumulate` +=.
struct GatherRows {
  static constexpr const char* name = "gather rows";
  Tensor table;    // f32 or bf16
  Tensor indices;  // i32 [1, output rows]
  bool accumulate = false;
  Tensor output;
};

// table[indices[r]] += input[r], for each r in order. Indices may repeat. A table of f64 is on
// the grid of device/grid.h, with a term for each r.
struct ScatterRows {
  static constexpr const char* name = "scatter rows";
  Tensor input;    // f32 or bf16
  Tensor indices;  // i32 [1, input rows]
  Tensor table;
};

// output = scale * input, or output += that. Each is f32 or bf16; a sum's output is f32. The output
// may be the input. On CPUs both may be f64, with no scale.
struct Convert {
  static constexpr const char* name = "convert";
  Tensor input;
  bool accumulate = false;
  Tensor output;
  float scale = 1;
};

// Each source to the target of the same size at its index. Only CPUs have it, whose threads then
// share the faults of targets that were never touched.
struct CopyBytes {
  static constexpr const char* name = "copy bytes";
  std::span<const std::span<std::byte>> sources;
  std::span<const std::span<std::byte>> targets;
};

// Zeros, in any dtype.
struct Clear {
  static constexpr const char* name = "clear";
  Tensor output;
};

// output[0][c] = sum over r of input[r][c], or with `accumulate` +=. There is at least one row.
// An output of f64 is on the grid of device/grid.h, with a term for each r.
struct ColumnSums {
  static constexpr const char* name = "column sums";
  Tensor input;  // narrow
  bool accumulate = false;
  Tensor output;
};

}  // namespace shardlm
