#include "formats/weights/mxfp4_tensor.h"

#include "formats/weights/quantization.h"

namespace shardlm {

std::vector<std::byte> Mxfp4Tensor::read_gguf_rows(int64_t first, int64_t step,
                                                   int64_t count) const {
  if (count == 0) return {};
  constexpr int64_t code_bytes = mxfp4_block_columns / 2;
  constexpr int64_t half = code_bytes / 2;
  constexpr std::byte low{0x0F};
  const int64_t row_blocks = scales.shape.back();
  // One read of the rows between them too is faster than one for each row.
  std::vector<std::byte> exponents((((count - 1) * step) + 1) * row_blocks);
  std::vector<std::byte> pairs(exponents.size() * code_bytes);
  scales.read(first * row_blocks, exponents);
  codes.read(first * row_blocks * code_bytes, pairs);

  std::vector<std::byte> blocks(count * row_blocks * (1 + code_bytes));
  std::byte* target = blocks.data();
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t block = 0; block < row_blocks; ++block) {
      const int64_t index = (row * step * row_blocks) + block;
      const std::byte* source = &pairs[index * code_bytes];
      *target++ = exponents[index];
      // GGUF's byte has a column of the block's first half, and the same of its second.
      for (int64_t byte = 0; byte < half; ++byte) {
        const std::byte early = source[byte];
        const std::byte late = source[half + byte];
        *target++ = (early & low) | (late << 4);
        *target++ = (early >> 4) | (late & ~low);
      }
    }
  }
  return blocks;
}

}  // namespace shardlm
