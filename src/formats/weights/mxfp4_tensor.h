// A stack of matrices in MXFP4, as gpt-oss is published: 4-bit floats, and a power of two for each
// 32 of a row. Both tensors are of bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "formats/weights/safetensors.h"

namespace shardlm {

// Both tensors must outlive it.
struct Mxfp4Tensor {
  // NAME_blocks, [matrices, rows, blocks, 16]. A byte has two neighbours, the first in its low
  // half.
  const StoredTensor& codes;
  // NAME_scales, [matrices, rows, blocks].
  const StoredTensor& scales;

  // The rows first, first + step and so on, counted through the whole stack, as the blocks of
  // GGUF's type of that name.
  std::vector<std::byte> read_gguf_rows(int64_t first, int64_t step, int64_t count) const;
};

}  // namespace shardlm
