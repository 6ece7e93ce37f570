// The decoders of GGUF's quantized types. model/gguf/coded_rows.h says what their words hold.
#include <cstdint>

#include "formats/gguf/types.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/formats/coded.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/formats/coded_format-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// `count` bits from bit `first` on, of each lane.
HWY_INLINE Integers field(Integers words, int first, int count) {
  return hn::And(hn::ShiftRightSame(words, first), hn::Set(integers, (1 << count) - 1));
}

// Likewise of each byte.
HWY_INLINE Integers byte_fields(Integers words, int first, int count) {
  return hn::And(hn::ShiftRightSame(words, first), each_byte((1 << count) - 1));
}

HWY_INLINE Vector times(Vector scale, Integers factor) {
  return hn::Mul(scale, hn::ConvertTo(floats, factor));
}

HWY_INLINE Integers less(Integers values, int zero) {
  return hn::Sub(values, hn::Set(integers, zero));
}

template <class CodesOf>
HWY_INLINE Stretch with_codes(const CodesOf& codes_of) {
  Stretch stretch{};
#pragma GCC unroll 8
  for (int quad = 0; quad < stretch_quads; ++quad) {
    stretch.codes[quad] = codes_of(quad);
  }
  return stretch;
}

template <WeightFormat Format, GroupKind Kind, int Zero = 0>
struct Lines {
  static constexpr WeightFormat format = Format;
  static constexpr GroupKind kind = Kind;
  static constexpr int zero = Zero;

  HWY_INLINE Integers word(int index) const { return load_line(lines, index); }

  // Of a stretch whose four words have its second half in their high nibbles.
  HWY_INLINE Integers nibbles(int first_word, int quad) const {
    return byte_fields(word(first_word + (quad % 4)), quad / 4 * 4, 4);
  }

  HWY_INLINE Stretch looked_up(const gguf::LevelTable& table, int first_word) const {
    const auto levels =
        hn::Add(hn::LoadDup128(signed_bytes, table.data()), hn::Set(signed_bytes, Zero));
    return with_codes([&](int quad) HWY_ATTR {
      const auto indices = hn::BitCast(signed_bytes, nibbles(first_word, quad));
      return hn::BitCast(integers, hn::TableLookupBytes(levels, indices));
    });
  }

  const std::byte* lines;
};

// The types with blocks of 32. A pair of them starts with a word that has both scales.
template <WeightFormat Format, int HighestCode, int Zero>
struct Paired
    : Lines<Format, GroupKind{.scales_each_stretch = true, .highest_code = HighestCode}, Zero> {
  HWY_INLINE Stretch operator()(int index) const {
    constexpr int words = traits_of(Format).coded_words;
    const int first = (index / 2 * words) + 1 + (index % 2 * (words / 2));
    const Integers scale = hn::ShiftRightSame(this->word(index / 2 * words), index % 2 * 16);
    Stretch stretch = codes_from(first);
    if constexpr (Format == WeightFormat::mxfp4) {
      stretch.scales[0] = hn::BitCast(floats, hn::ShiftLeft<16>(scale));
    } else {
      stretch.scales[0] = low_f16(scale);
    }
    return stretch;
  }

  HWY_INLINE Stretch codes_from(int first) const {
    if constexpr (Format == WeightFormat::iq4_nl) return this->looked_up(gguf::iq4_levels, first);
    if constexpr (Format == WeightFormat::mxfp4) return this->looked_up(gguf::mxfp4_levels, first);
    return with_codes([&](int quad) HWY_ATTR {
      if constexpr (Format == WeightFormat::q8_0) return this->word(first + quad);
      if constexpr (Format == WeightFormat::q4_0) return this->nibbles(first, quad);
      return hn::Or(this->nibbles(first + 1, quad),
                    hn::ShiftLeft<4>(byte_fields(this->word(first), quad, 1)));
    });
  }
};

// Q4_1 and Q5_1, whose blocks start with a word that has a scale and an offset.
template <WeightFormat Format>
struct Shifted : Lines<Format, GroupKind{.scales_each_stretch = true,
                                         .has_offset = true,
                                         .highest_code = (1 << code_bits(Format)) - 1}> {
  HWY_INLINE Stretch operator()(int index) const {
    const int first = index * static_cast<int>(traits_of(Format).coded_words / 2);
    Stretch stretch = with_codes([&](int quad) HWY_ATTR {
      if constexpr (code_bits(Format) == 4) return this->nibbles(first + 1, quad);
      return hn::Or(this->nibbles(first + 2, quad),
                    hn::ShiftLeft<4>(byte_fields(this->word(first + 1), quad, 1)));
    });
    stretch.scales[0] = low_f16(this->word(first));
    stretch.offsets[0] = high_f16(this->word(first));
    return stretch;
  }
};

struct Q2K : Lines<WeightFormat::q2_k, GroupKind{.columns = 16, .has_offset = true}> {
  HWY_INLINE Stretch operator()(int index) const {
    Stretch stretch = with_codes([&](int quad) HWY_ATTR {
      return byte_fields(word(4 + (index / 4 * 8) + quad), index % 4 * 2, 2);
    });
    for (int part = 0; part < 2; ++part) {
      const int bit = (index % 2 * 16) + (part * 8);
      stretch.scales[part] = times(scale, field(word(index / 2), bit, 4));
      stretch.offsets[part] = times(offset, field(word(index / 2), bit + 4, 4));
    }
    return stretch;
  }

  Vector scale = low_f16(word(20));
  Vector offset = hn::Neg(high_f16(word(20)));
};

struct Q3K : Lines<WeightFormat::q3_k, GroupKind{.columns = 16}, 4> {
  HWY_INLINE Stretch operator()(int index) const {
    Stretch stretch = with_codes([&](int quad) HWY_ATTR {
      return hn::Or(byte_fields(word(8 + (index / 4 * 8) + quad), index % 4 * 2, 2),
                    hn::ShiftLeft<2>(byte_fields(word(quad), index, 1)));
    });
    for (int part = 0; part < 2; ++part) {
      const int bit = (index % 2 * 16) + (part * 8);
      const Integers low = field(word(24 + (index / 2 % 2)), bit + (index / 4 * 4), 4);
      const Integers high = field(word(26), bit + (index / 2 * 2), 2);
      stretch.scales[part] = times(scale, less(hn::Or(low, hn::ShiftLeft<4>(high)), 32));
    }
    return stretch;
  }

  Vector scale = low_f16(word(27));
};

// Q4_K and Q5_K.
template <WeightFormat Format>
struct Q45K
    : Lines<Format, GroupKind{.has_offset = true, .highest_code = (1 << code_bits(Format)) - 1}> {
  HWY_INLINE Stretch operator()(int index) const {
    constexpr int first = code_bits(Format) == 4 ? 4 : 12;
    Stretch stretch = with_codes([&](int quad) HWY_ATTR {
      const Integers low =
          byte_fields(this->word(first + (index / 2 * 8) + quad), index % 2 * 4, 4);
      if constexpr (code_bits(Format) == 4) return low;
      return hn::Or(low, hn::ShiftLeft<4>(byte_fields(this->word(4 + quad), index, 1)));
    });
    stretch.scales[0] = times(scale, factor(0, index));
    stretch.offsets[0] = times(offset, factor(1, index));
    return stretch;
  }

  // The last four of the scales, and of the minimums, have their top bits beside the first four.
  HWY_INLINE Integers factor(int is_minimum, int index) const {
    const Integers early = this->word(1 + is_minimum);
    const int bit = index % 4 * 8;
    if (index < 4) return field(early, bit, 6);
    return hn::Or(field(this->word(3), bit + (4 * is_minimum), 4),
                  hn::ShiftLeft<4>(field(early, bit + 6, 2)));
  }

  Vector scale = low_f16(this->word(0));
  Vector offset = hn::Neg(high_f16(this->word(0)));
};

struct Q6K : Lines<WeightFormat::q6_k, GroupKind{.columns = 16, .highest_code = 63}, 32> {
  HWY_INLINE Stretch operator()(int index) const {
    const int half = index / 4;
    Stretch stretch = with_codes([&](int quad) HWY_ATTR {
      const Integers low = word((16 * half) + (index % 2 * 8) + quad);
      const Integers high = word(32 + (8 * half) + quad);
      return hn::Or(byte_fields(low, index % 4 / 2 * 4, 4),
                    hn::ShiftLeft<4>(byte_fields(high, index % 4 * 2, 2)));
    });
    for (int part = 0; part < 2; ++part) {
      const Integers at_top =
          hn::ShiftLeftSame(word(48 + (index / 2)), 24 - (index % 2 * 16) - (part * 8));
      stretch.scales[part] = times(scale, hn::ShiftRight<24>(at_top));
    }
    return stretch;
  }

  Vector scale = low_f16(word(52));
};

struct Iq4Xs : Lines<WeightFormat::iq4_xs, GroupKind{.highest_code = any_byte}> {
  HWY_INLINE Stretch operator()(int index) const {
    Stretch stretch = looked_up(gguf::iq4_levels, 2 + (4 * index));
    const Integers high = hn::ShiftLeft<4>(field(word(0), 16 + (2 * index), 2));
    stretch.scales[0] = times(scale, less(hn::Or(field(word(1), 4 * index, 4), high), 32));
    return stretch;
  }

  Vector scale = low_f16(word(0));
};

// A gguf::WidenedBlock.
template <WeightFormat Format, const gguf::LevelTable& Table>
struct Widened : Lines<Format, GroupKind{.columns = 16, .highest_code = any_byte}> {
  HWY_INLINE Stretch operator()(int index) const {
    Stretch stretch = this->looked_up(Table, 3 + (4 * index));
    for (int part = 0; part < 2; ++part) {
      const Integers bits = field(this->word(1 + (index / 4)), (index % 4 * 8) + (part * 4), 4);
      stretch.scales[part] =
          times(hn::BitCast(floats, this->word(0)), less(hn::ShiftLeft<1>(bits), -1));
    }
    return stretch;
  }
};

using enum WeightFormat;

}  // namespace

FormatKernels format_kernels(FormatTag<q8_0> /*format*/, bool has_dots) {
  return coded_kernels<Paired<q8_0, any_byte, 0>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q5_0> /*format*/, bool has_dots) {
  return coded_kernels<Paired<q5_0, 31, 16>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q4_0> /*format*/, bool has_dots) {
  return coded_kernels<Paired<q4_0, 15, 8>>(has_dots);
}

FormatKernels format_kernels(FormatTag<iq4_nl> /*format*/, bool has_dots) {
  return coded_kernels<Paired<iq4_nl, any_byte, 0>>(has_dots);
}

FormatKernels format_kernels(FormatTag<mxfp4> /*format*/, bool has_dots) {
  return coded_kernels<Paired<mxfp4, 31, 12>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q5_1> /*format*/, bool has_dots) {
  return coded_kernels<Shifted<q5_1>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q4_1> /*format*/, bool has_dots) {
  return coded_kernels<Shifted<q4_1>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q6_k> /*format*/, bool has_dots) {
  return coded_kernels<Q6K>(has_dots);
}

FormatKernels format_kernels(FormatTag<q5_k> /*format*/, bool has_dots) {
  return coded_kernels<Q45K<q5_k>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q4_k> /*format*/, bool has_dots) {
  return coded_kernels<Q45K<q4_k>>(has_dots);
}

FormatKernels format_kernels(FormatTag<q3_k> /*format*/, bool has_dots) {
  return coded_kernels<Q3K>(has_dots);
}

FormatKernels format_kernels(FormatTag<q2_k> /*format*/, bool has_dots) {
  return coded_kernels<Q2K>(has_dots);
}

FormatKernels format_kernels(FormatTag<iq4_xs> /*format*/, bool has_dots) {
  return coded_kernels<Iq4Xs>(has_dots);
}

FormatKernels format_kernels(FormatTag<iq3_s> /*format*/, bool has_dots) {
  return coded_kernels<Widened<iq3_s, gguf::iq3_s_levels>>(has_dots);
}

FormatKernels format_kernels(FormatTag<iq3_xxs> /*format*/, bool has_dots) {
  return coded_kernels<Widened<iq3_xxs, gguf::iq3_xxs_levels>>(has_dots);
}

FormatKernels format_kernels(FormatTag<iq2> /*format*/, bool has_dots) {
  return coded_kernels<Widened<iq2, gguf::iq2_levels>>(has_dots);
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
