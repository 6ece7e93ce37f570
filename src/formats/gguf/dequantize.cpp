// Plain decoders of GGUF's blocks. Inference has its own, in device/cpu/formats/coded.cpp.
#include <cstring>

#include "formats/gguf/blocks.h"

namespace shardlm::gguf {
namespace {

class BlockBytes {
 public:
  explicit BlockBytes(const void* first) : bytes_(static_cast<const uint8_t*>(first)) {}

  // `count` bits of a byte, from bit `first` on.
  int bits(int offset, int first, int count) const {
    return (bytes_[offset] >> first) & ((1 << count) - 1);
  }
  int signed_byte(int offset) const { return static_cast<int8_t>(bytes_[offset]); }
  float half(int offset) const {
    return float_from_f16(bytes_[offset] | (bytes_[offset + 1] << 8));
  }

  // Of columns whose codes start at `offset`, and take 16 bytes for each 32.
  int nibble(int offset, int column) const {
    return bits(offset + (column / 32 * 16) + (column % 16), column / 16 % 2 * 4, 4);
  }
  // Of 32 columns, whose top bits come before their nibbles.
  int five_bits(int offset, int column) const {
    return (bits(offset + (column / 8), column % 8, 1) << 4) | nibble(offset + 4, column);
  }
  // Of 256 columns, in planes of 32 bytes.
  int in_planes(int offset, int column, int count) const {
    const int per_byte = 8 / count;
    return bits(offset + (column / 32 / per_byte * 32) + (column % 32),
                column / 32 % per_byte * count, count);
  }

 private:
  const uint8_t* bytes_;
};

// Sets the 16 values from column `first` on.
template <class LevelOf>
void set_group(float* values, int first, float scale, float offset, const LevelOf& level_of) {
  for (int column = first; column < first + 16; ++column) {
    values[column] = (scale * static_cast<float>(level_of(column))) + offset;
  }
}

float scaled_by(float scale, int factor) {
  return scale * static_cast<float>(factor);
}

void dequantize_short_group(Type type, BlockBytes block, int first, float* values) {
  const auto set = [&](float offset, const auto& level_of) {
    set_group(values, first, block.half(0), offset, level_of);
  };
  switch (type) {
    case Type::q8_0:
      return set(0, [&](int column) { return block.signed_byte(2 + column); });
    case Type::q5_1:
      return set(block.half(2), [&](int column) { return block.five_bits(4, column); });
    case Type::q5_0:
      return set(0, [&](int column) { return block.five_bits(2, column) - 16; });
    case Type::q4_1:
      return set(block.half(2), [&](int column) { return block.nibble(4, column); });
    case Type::q4_0:
      return set(0, [&](int column) { return block.nibble(2, column) - 8; });
    case Type::iq4_nl:
      return set(0, [&](int column) { return iq4_levels[block.nibble(2, column)]; });
    default:
      return set_group(values, first, mxfp4_scale(block.bits(0, 0, 8)), 0,
                       [&](int column) { return mxfp4_levels[block.nibble(1, column)]; });
  }
}

// Of Q4_K and Q5_K, for each 32 columns.
int six_bit_factor(BlockBytes block, int is_minimum, int index) {
  const int early = 4 + (4 * is_minimum) + (index % 4);
  if (index < 4) return block.bits(early, 0, 6);
  return block.bits(8 + index, 4 * is_minimum, 4) | (block.bits(early, 6, 2) << 4);
}

void dequantize_long_group(Type type, BlockBytes block, int first, float* values) {
  const int group = first / 16;
  const int pair = first / 32;
  switch (type) {
    case Type::q6_k:
      return set_group(values, first, scaled_by(block.half(208), block.signed_byte(192 + group)), 0,
                       [&](int column) {
                         const int low = block.bits((column / 128 * 64) + (column % 64),
                                                    column / 64 % 2 * 4, 4);
                         return (low | (block.in_planes(128, column, 2) << 4)) - 32;
                       });
    case Type::q5_k:
    case Type::q4_k:
      return set_group(values, first, scaled_by(block.half(0), six_bit_factor(block, 0, pair)),
                       -scaled_by(block.half(2), six_bit_factor(block, 1, pair)), [&](int column) {
                         if (type == Type::q4_k) return block.in_planes(16, column, 4);
                         return block.in_planes(48, column, 4) |
                                (block.in_planes(16, column, 1) << 4);
                       });
    case Type::q3_k: {
      const int factor = block.bits(96 + (group % 8), group / 8 * 4, 4) |
                         (block.bits(104 + (group % 4), group / 4 * 2, 2) << 4);
      return set_group(values, first, scaled_by(block.half(108), factor - 32), 0, [&](int column) {
        return (block.in_planes(32, column, 2) | (block.in_planes(0, column, 1) << 2)) - 4;
      });
    }
    case Type::q2_k:
      return set_group(values, first, scaled_by(block.half(80), block.bits(group, 0, 4)),
                       -scaled_by(block.half(82), block.bits(group, 4, 4)),
                       [&](int column) { return block.in_planes(16, column, 2); });
    default: {
      const int factor = block.bits(4 + (pair / 2), pair % 2 * 4, 4) |
                         (block.bits(2 + (pair / 4), pair % 4 * 2, 2) << 4);
      return set_group(values, first, scaled_by(block.half(0), factor - 32), 0,
                       [&](int column) { return iq4_levels[block.nibble(8, column)]; });
    }
  }
}

void dequantize_widened(const WidenedBlock& block, const LevelTable& levels, float* values) {
  const BlockBytes codes(block.codes.data());
  for (int group = 0; group < 16; ++group) {
    const int factor = BlockBytes(block.factors.data()).bits(group / 2, group % 2 * 4, 4);
    set_group(values, 16 * group, scaled_by(block.scale, (2 * factor) + 1), 0,
              [&](int column) { return levels[codes.nibble(0, column)]; });
  }
}

}  // namespace

void dequantize(Type type, const std::byte* blocks, std::span<float> values) {
  const TypeTraits& traits = traits_of(type);
  if (traits.element) return widen(*traits.element, blocks, values);
  const LevelTable* levels = widened_levels(type);
  const auto dequantize_group =
      traits.block_columns == 32 ? dequantize_short_group : dequantize_long_group;
  for (; !values.empty(); values = values.subspan(traits.block_columns)) {
    if (levels != nullptr) {
      dequantize_widened(widen_block(type, blocks), *levels, values.data());
    } else {
      for (int first = 0; first < traits.block_columns; first += 16) {
        dequantize_group(type, BlockBytes(blocks), first, values.data());
      }
    }
    blocks += traits.block_bytes;
  }
}

}  // namespace shardlm::gguf
