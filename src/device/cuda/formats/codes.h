// The GPU's layout of quantized matrices.
//
// They and their inputs lie in the order in which a warp hands them to the tensor cores, so each
// load is one run of memory. Of each group, lane 4r + c takes part c of a strip's rows r and r + 8
// (its two sides), and part c of token r. A block of a strip has its scales, in q4 its factors, and
// then each group:
//
//   q8: for each half of the part, a chunk of signed levels
//   q4: a chunk with a word for each half and side, whose last four codes are in the high nibbles
//   q6: such a chunk of the codes' low bits, then a word for each side with their top two bits
//
// No byte holds bits of two rows, so rows can be stored in any order.
#pragma once

#include "device/cuda/common.h"
#include "device/quantization.h"

namespace shardlm::gpu {

constexpr int block_groups = block_columns / group_columns;

template <class Element>
using Pair = Vector<Element, 2>;

// The layout follows from these traits, which a kernel can read only as constants.
template <WeightFormat format>
constexpr int code_width = code_bits(format);
template <WeightFormat format>
constexpr bool is_factored = has_factors(format);

// What q6 and q4 store for a code of zero.
template <WeightFormat format>
constexpr int stored_zero = 1 << (code_bits(format) - 1);

// One block of one strip. Each accessor gives what one of the warp's lanes takes.
template <WeightFormat format>
struct StoredBlock {
  static constexpr int full_bytes =
      MatrixShape{.columns = block_columns, .format = format}.strip_bytes();

  std::byte* data;
  int groups;

  GPU_FUNCTION int group_offset(int group) const {
    const int factor_lines = is_factored<format> ? (groups + 1) / 2 : 0;
    return (line_bytes * (1 + factor_lines)) + (group * group_bytes);
  }

  GPU_FUNCTION int bytes() const { return group_offset(groups); }

  // For each side.
  GPU_FUNCTION Pair<float>& scales(int lane) const { return at<Pair<float>>(0, lane / 4); }

  // For each side, a nibble for each of two groups.
  GPU_FUNCTION Pair<uint8_t>& factors(int group, int lane) const {
    return at<Pair<uint8_t>>(line_bytes * (1 + (group / 2)), lane);
  }

  GPU_FUNCTION Chunk& chunk(int group, int index, int lane) const {
    return at<Chunk>(group_offset(group), (index * warp_lanes) + lane);
  }

  GPU_FUNCTION Pair<uint32_t>& top_bits(int group, int lane) const {
    return at<Pair<uint32_t>>(group_offset(group) + (warp_lanes * int{sizeof(Chunk)}), lane);
  }

 private:
  static constexpr int line_bytes = 4 * strip_rows;
  static constexpr int group_bytes = strip_rows * group_columns * code_bits(format) / 8;

  template <class Item>
  GPU_FUNCTION Item& at(int offset, int index) const {
    return reinterpret_cast<Item*>(data + offset)[index];
  }
};

// The second half of a gated matrix starts at strip `strips`.
struct StoredMatrix {
  Matrix matrix;
  int strip_bytes;
  int strips;
  int blocks;
  int groups;

  static StoredMatrix of(const Matrix& matrix) {
    const MatrixShape& shape = matrix.shape;
    return {matrix, static_cast<int>(shape.strip_bytes()),
            static_cast<int>(divide_up(shape.outputs, strip_rows)),
            static_cast<int>(block_count(shape)),
            static_cast<int>(divide_up(shape.columns, group_columns))};
  }

  GPU_FUNCTION int groups_of(int block) const {
    return std::min(groups - (block * block_groups), int{block_groups});
  }

  GPU_FUNCTION int order_of(int block) const {
    return static_cast<int>(mixing_order(columns_in_block(matrix.shape, block)));
  }

  template <WeightFormat format>
  GPU_FUNCTION StoredBlock<format> block(int strip, int index) const {
    return {
        matrix.data + (int64_t{strip} * strip_bytes) + (index * StoredBlock<format>::full_bytes),
        groups_of(index)};
  }
};

// A lane's share of a block as signed bytes. For each half of each group's part, it has the first
// four columns of both sides, and then the last four.
struct Levels {
  std::array<Chunk, 2 * block_groups> halves;
  Pair<float> scales;
};

// A lane's share of a block as it is stored. Nothing waits for its loads until it is decoded.
template <WeightFormat format>
class Codes {
 public:
  // A short block repeats its last group, for which the input has zeros.
  GPU_FUNCTION Codes(const StoredBlock<format>& block, int lane) : scales_(block.scales(lane)) {
    GPU_UNROLL
    for (int group = 0; group < block_groups; ++group) {
      const int source = std::min(group, block.groups - 1);
      GPU_UNROLL
      for (int index = 0; index < group_chunks; ++index) {
        chunks_[(group * group_chunks) + index] = block.chunk(source, index, lane);
      }
      if constexpr (code_width<format> == 6) top_bits_[group] = block.top_bits(source, lane);
      if constexpr (is_factored<format>) {
        if (group % 2 == 0)
          factors_[group / 2] = reinterpret_cast<const uint16_t&>(block.factors(source, lane));
      }
    }
  }

  GPU_FUNCTION Levels decode() const {
    Levels levels{{}, scales_};
    GPU_UNROLL
    for (int index = 0; index < 2 * block_groups; ++index) {
      GPU_UNROLL
      for (int word = 0; word < 4; ++word) {
        levels.halves[index][word] = decode_word(index / 2, index % 2, word);
      }
    }
    if constexpr (is_factored<format>) levels.scales = {{-scales_[0], -scales_[1]}};
    return levels;
  }

 private:
  static constexpr int group_chunks = code_width<format> == 8 ? 2 : 1;
  static constexpr uint32_t ones = 0x01010101U;

  // Each byte's code times `factor`. Raised by 128 they all fit a byte, so one product does four.
  static GPU_FUNCTION uint32_t signed_products(uint32_t codes, int factor) {
    const auto raise = static_cast<uint32_t>(128 - (stored_zero<format> * factor));
    return ((codes * static_cast<uint32_t>(factor)) + (raise * ones)) ^ (128 * ones);
  }

  // factor_of the nibble at this bit, without a branch.
  static GPU_FUNCTION int factor_at(uint32_t word, int bit) {
    return (static_cast<int32_t>(word << (28 - bit)) >> 28) ^ 8;
  }

  GPU_FUNCTION uint32_t decode_word(int group, int half, int word) const {
    if constexpr (code_width<format> == 8) {
      return chunks_[(2 * group) + half][word];
    } else {
      const int side = word % 2;
      const uint32_t nibbles = (chunks_[group][(2 * half) + side] >> (word / 2 * 4)) & (15 * ones);
      if constexpr (code_width<format> == 6) {
        const uint32_t top = top_bits_[group][side] >> ((4 * half) + (word / 2 * 2));
        return signed_products(nibbles | ((top & (3 * ones)) << 4), 1);
      } else {
        // Negated, like the scale, since a level can be 128 but not -128.
        return signed_products(nibbles,
                               -factor_at(factors_[group / 2], (8 * side) + (group % 2 * 4)));
      }
    }
  }

  Pair<float> scales_;
  std::array<Chunk, block_groups * group_chunks> chunks_{};
  std::array<Pair<uint32_t>, block_groups> top_bits_{};
  std::array<uint32_t, block_groups / 2> factors_{};
};

}  // namespace shardlm::gpu
