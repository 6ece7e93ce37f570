// The decoders of GGUF's quantized types. model/gguf/coded_rows.h says what their words hold.
//
// A decoder reads one row of one unit. Of each span of 16 columns it takes the same four, its quad,
// and `levels(span)` has a signed byte for each. With `level` that byte times `level_size`, a
// weight is
//
//   in blocks of 32     scale(group) * level + offset(group)
//   in blocks of 256    scale() * factor(group) * level + offset() * (a byte of minimums(group))
//
// Callers unroll their loops, so that every shift is a constant and what spans share is done once.
#pragma once

#include <type_traits>

#include "device/cuda/formats/coded_layout.h"
#include "formats/gguf/types.h"

namespace shardlm::gpu {

constexpr int span_columns = 16;

constexpr uint32_t in_each_byte(uint32_t value) {
  return value * 0x01010101U;
}

// Of each byte, `count` bits from bit `first` on, moved to bit `target`.
GPU_FUNCTION uint32_t byte_fields(uint32_t word, int first, int count, int target = 0) {
  const uint32_t moved = first >= target ? word >> (first - target) : word << (target - first);
  return moved & in_each_byte(((1U << count) - 1) << target);
}

// Takes 128 from each byte. So a code in a byte's top bits loses half of its range, at no cost.
GPU_FUNCTION uint32_t centered(uint32_t bytes) {
  return bytes ^ in_each_byte(128);
}

GPU_FUNCTION int signed_byte(uint32_t word, int byte) {
  return static_cast<int8_t>(word >> (8 * byte));
}

GPU_FUNCTION uint32_t repeated_byte(uint32_t word, int byte) {
  return pick_bytes(word, 0, 0x1111U * byte);
}

GPU_FUNCTION float f16_in(uint32_t word, int half) {
  return widen_f16(static_cast<uint16_t>(word >> (16 * half)));
}

constexpr gguf::LevelTable level_table_of(WeightFormat format) {
  if (format == WeightFormat::mxfp4) return gguf::mxfp4_levels;
  if (format == WeightFormat::iq3_s) return gguf::iq3_s_levels;
  if (format == WeightFormat::iq3_xxs) return gguf::iq3_xxs_levels;
  return format == WeightFormat::iq2 ? gguf::iq2_levels : gguf::iq4_levels;
}

constexpr uint32_t pack_levels(const gguf::LevelTable& table, int first) {
  uint32_t word = 0;
  for (int index = 0; index < 4; ++index) {
    word |= uint32_t{static_cast<uint8_t>(table[first + index])} << (8 * index);
  }
  return word;
}

// What the decoders share. A group is the spans that have one scale or factor.
template <WeightFormat format, int spans_in_group>
struct CodedRow {
  static constexpr int unit_words = traits_of(format).coded_words;
  static constexpr int unit_columns = traits_of(format).padding_columns;
  static constexpr int bits = code_bits(format);
  static constexpr int group_spans = spans_in_group;
  static constexpr int groups = unit_columns / span_columns / group_spans;
  static constexpr bool has_factors = unit_columns == block_columns;
  // A decoder may hide these two.
  static constexpr bool has_offset = false;
  static constexpr float level_size = 1;

  CodedWords words;
  int quad;

  // Of four words with a byte for each column of a span.
  GPU_FUNCTION uint32_t own(int first_word) const { return words[first_word + quad]; }

  // Of a block of 32 whose four words have its second span in their high nibbles. Codes of five
  // bits have a word with the fifth before those.
  GPU_FUNCTION uint32_t short_block(int first_word, int span, int target) const {
    const uint32_t low = byte_fields(own(first_word + bits - 4), span % 2 * 4, 4, target);
    if (bits == 4) return low;
    return low | byte_fields(words[first_word] >> quad, span % 2 * 4, 1, target + 4);
  }

  // Likewise, with nibbles that name the levels of the format's table.
  GPU_FUNCTION uint32_t looked_up(int first_word, int span) const {
    return pick_bytes(levels_of(own(first_word)), levels_of(own(first_word) >> 16),
                      span % 2 == 0 ? 0x6420U : 0x7531U);
  }

 private:
  template <int first>
  static constexpr uint32_t four_levels = pack_levels(level_table_of(format), first);

  // Of a word's first four nibbles.
  static GPU_FUNCTION uint32_t levels_of(uint32_t nibbles) {
    const uint32_t early = pick_bytes(four_levels<0>, four_levels<4>, nibbles & 0x7777U);
    const uint32_t late = pick_bytes(four_levels<8>, four_levels<12>, nibbles & 0x7777U);
    return pick_bytes(early, late, 0x3210U | ((nibbles >> 1) & 0x4444U));
  }
};

// The types with blocks of 32 and no offset. A pair of them starts with a word that has both
// scales.
template <WeightFormat format>
struct PairedDecoder : CodedRow<format, 2> {
  static constexpr bool has_table = format == WeightFormat::iq4_nl || format == WeightFormat::mxfp4;
  static constexpr int spare_bits = has_table ? 0 : 8 - code_bits(format);
  static constexpr float level_size = 1.0F / (1 << spare_bits);

  GPU_FUNCTION uint32_t levels(int span) const {
    const int first = 1 + (span / 2 * (this->unit_words / 2));
    if constexpr (has_table) {
      return this->looked_up(first, span);
    } else if constexpr (format == WeightFormat::q8_0) {
      return this->own(first + (span % 2 * 4));
    } else {
      return centered(this->short_block(first, span, spare_bits));
    }
  }

  GPU_FUNCTION float scale(int group) const {
    const uint32_t both = this->words[0];
    if constexpr (format == WeightFormat::mxfp4) {
      return group == 0 ? first_of(both) : second_of(both);
    } else {
      return f16_in(both, group);
    }
  }
};

// Q4_1 and Q5_1, whose blocks start with a word that has a scale and an offset.
template <WeightFormat format>
struct ShiftedDecoder : CodedRow<format, 2> {
  static constexpr bool has_offset = true;

  GPU_FUNCTION uint32_t levels(int span) const {
    return this->short_block(start(span / 2) + 1, span, 0);
  }

  GPU_FUNCTION float scale(int group) const { return f16_in(this->words[start(group)], 0); }
  GPU_FUNCTION float offset(int group) const { return f16_in(this->words[start(group)], 1); }

 private:
  GPU_FUNCTION int start(int group) const { return group * (this->unit_words / 2); }
};

struct Q2KDecoder : CodedRow<WeightFormat::q2_k, 1> {
  static constexpr bool has_offset = true;

  GPU_FUNCTION uint32_t levels(int span) const {
    return byte_fields(own(4 + (span / 8 * 8) + (span % 2 * 4)), span / 2 % 4 * 2, 2);
  }

  GPU_FUNCTION int factor(int span) const {
    return signed_byte(byte_fields(words[span / 4], 0, 4), span % 4);
  }

  GPU_FUNCTION uint32_t minimums(int span) const {
    return repeated_byte(byte_fields(words[span / 4], 4, 4), span % 4);
  }

  GPU_FUNCTION float scale() const { return f16_in(words[20], 0); }
  GPU_FUNCTION float offset() const { return -f16_in(words[20], 1); }
};

struct Q3KDecoder : CodedRow<WeightFormat::q3_k, 1> {
  static constexpr float level_size = 1.0F / 32;

  GPU_FUNCTION uint32_t levels(int span) const {
    return centered(byte_fields(own(8 + (span / 8 * 8) + (span % 2 * 4)), span / 2 % 4 * 2, 2, 5) |
                    byte_fields(own(span % 2 * 4), span / 2, 1, 7));
  }

  GPU_FUNCTION int factor(int span) const {
    const uint32_t raised = byte_fields(words[24 + (span / 4 % 2)], span / 8 * 4, 4) |
                            byte_fields(words[26], span / 4 * 2, 2, 4);
    return signed_byte(centered(raised + in_each_byte(128 - 32)), span % 4);
  }

  GPU_FUNCTION float scale() const { return f16_in(words[27], 0); }
};

// Q4_K and Q5_K.
template <WeightFormat format>
struct Q45KDecoder : CodedRow<format, 2> {
  static constexpr bool has_offset = true;

  GPU_FUNCTION uint32_t levels(int span) const {
    const int first = (this->bits == 4 ? 4 : 12) + (span / 4 * 8) + (span % 2 * 4);
    const uint32_t low = byte_fields(this->own(first), span / 2 % 2 * 4, 4);
    if (this->bits == 4) return low;
    return low | byte_fields(this->own(4 + (span % 2 * 4)), span / 2, 1, 4);
  }

  GPU_FUNCTION int factor(int group) const {
    return static_cast<int>(pick_bytes(six_bits(0, group), 0, 0x4440U + (group % 4)));
  }

  GPU_FUNCTION uint32_t minimums(int group) const {
    return repeated_byte(six_bits(1, group), group % 4);
  }

  GPU_FUNCTION float scale() const { return f16_in(this->words[0], 0); }
  GPU_FUNCTION float offset() const { return -f16_in(this->words[0], 1); }

 private:
  // The last four of the factors, and of the minimums, have their top bits beside the first four.
  GPU_FUNCTION uint32_t six_bits(int is_minimum, int group) const {
    const uint32_t early = this->words[1 + is_minimum];
    if (group < 4) return byte_fields(early, 0, 6);
    return byte_fields(this->words[3], 4 * is_minimum, 4) | byte_fields(early, 6, 2, 4);
  }
};

struct Q6KDecoder : CodedRow<WeightFormat::q6_k, 1> {
  static constexpr float level_size = 1.0F / 4;

  GPU_FUNCTION uint32_t levels(int span) const {
    return centered(byte_fields(own((span / 8 * 16) + (span % 4 * 4)), span / 4 % 2 * 4, 4, 2) |
                    byte_fields(own(32 + (span / 8 * 8) + (span % 2 * 4)), span / 2 % 4 * 2, 2, 6));
  }

  GPU_FUNCTION int factor(int span) const { return signed_byte(words[48 + (span / 4)], span % 4); }
  GPU_FUNCTION float scale() const { return f16_in(words[52], 0); }
};

struct Iq4XsDecoder : CodedRow<WeightFormat::iq4_xs, 2> {
  GPU_FUNCTION uint32_t levels(int span) const { return looked_up(2 + (span / 2 * 4), span); }

  GPU_FUNCTION int factor(int group) const {
    const uint32_t low = (words[1] >> (4 * group)) & 15;
    const uint32_t high = (words[0] >> (12 + (2 * group))) & 48;
    return static_cast<int>(low | high) - 32;
  }

  GPU_FUNCTION float scale() const { return f16_in(words[0], 0); }
};

// A gguf::WidenedBlock.
template <WeightFormat format>
struct WidenedDecoder : CodedRow<format, 1> {
  GPU_FUNCTION uint32_t levels(int span) const { return this->looked_up(3 + (span / 2 * 4), span); }

  GPU_FUNCTION int factor(int span) const {
    const uint32_t doubled = byte_fields(this->words[1 + (span / 8)], span % 2 * 4, 4, 1);
    return signed_byte(doubled | in_each_byte(1), span / 2 % 4);
  }

  GPU_FUNCTION float scale() const { return float_from_bits(this->words[0]); }
};

template <WeightFormat format>
constexpr auto choose_decoder() {
  using enum WeightFormat;
  if constexpr (format == q5_1 || format == q4_1) {
    return ShiftedDecoder<format>{};
  } else if constexpr (format == q6_k) {
    return Q6KDecoder{};
  } else if constexpr (format == q5_k || format == q4_k) {
    return Q45KDecoder<format>{};
  } else if constexpr (format == q3_k) {
    return Q3KDecoder{};
  } else if constexpr (format == q2_k) {
    return Q2KDecoder{};
  } else if constexpr (format == iq4_xs) {
    return Iq4XsDecoder{};
  } else if constexpr (format == iq3_s || format == iq3_xxs || format == iq2) {
    return WidenedDecoder<format>{};
  } else {
    static_assert(format >= q8_0 && format <= mxfp4, "each coded format has a decoder");
    return PairedDecoder<format>{};
  }
}

template <WeightFormat format>
using DecoderOf = decltype(choose_decoder<format>());

// Calls `visit` with a coded format as a constant.
template <size_t index = 0, class Visit>
void with_coded_format(WeightFormat format, const Visit& visit) {
  if constexpr (index < weight_formats.size()) {
    constexpr auto candidate = static_cast<WeightFormat>(index);
    if constexpr (is_coded(candidate)) {
      if (format == candidate) visit(std::integral_constant<WeightFormat, candidate>{});
    }
    with_coded_format<index + 1>(format, visit);
  }
}

}  // namespace shardlm::gpu
