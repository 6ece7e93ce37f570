// Looks up the codebooks of the IQ2 and IQ3 types. All have a scale in their first two bytes, and
// code the sizes and the signs of each eight weights apart.
#include <bit>
#include <cstring>

#include "formats/gguf/blocks.h"
#include "formats/gguf/codebooks.h"

namespace shardlm::gguf {
namespace {

struct EightWeights {
  // The digits of the first four, and of the last four.
  const char* first;
  const char* last;
  uint32_t signs;
  uint32_t factor;
};

template <class Word>
uint32_t word_at(const std::byte* block, size_t offset) {
  Word word = 0;
  std::memcpy(&word, block + offset, sizeof(word));
  return word;
}

// An even number of the eight are negative, so seven bits tell all.
uint32_t with_parity(uint32_t bits) {
  bits &= 127;
  return bits | ((std::popcount(bits) & 1U) << 7);
}

EightWeights read_eight(Type type, const std::byte* block, size_t index) {
  const auto byte = [&](size_t offset) { return word_at<uint8_t>(block, offset); };
  const auto nibble = [&](size_t offset, size_t place) {
    return (byte(offset + (place / 2)) >> (place % 2 * 4)) & 15;
  };
  const auto of_eight = [](std::string_view book, size_t entry, uint32_t signs, uint32_t factor) {
    return EightWeights{&book[8 * entry], &book[(8 * entry) + 4], signs, factor};
  };
  const size_t group = index / 4;
  const size_t place = index % 4;
  switch (type) {
    case Type::iq2_xxs: {
      const uint32_t word = word_at<uint32_t>(block, 6 + (8 * group));
      return of_eight(iq2_xxs_codebook, byte(2 + (8 * group) + place),
                      with_parity(word >> (7 * place)), word >> 28);
    }
    case Type::iq2_xs: {
      const uint32_t word = word_at<uint16_t>(block, 2 + (2 * index));
      return of_eight(iq2_xs_codebook, word & 511, with_parity(word >> 9), nibble(66, index / 2));
    }
    case Type::iq2_s:
      return of_eight(iq2_s_codebook,
                      byte(2 + index) | (((byte(66 + group) >> (2 * place)) & 3) << 8),
                      byte(34 + index), nibble(74, index / 2));
    case Type::iq3_xxs: {
      const uint32_t word = word_at<uint32_t>(block, 66 + (4 * group));
      const auto four = [&](size_t at) { return &iq3_xxs_codebook[size_t{4} * byte(2 + at)]; };
      return {four(2 * index), four((2 * index) + 1), with_parity(word >> (7 * place)), word >> 28};
    }
    default: {
      const auto four = [&](size_t at) {
        const size_t entry = byte(2 + at) | (((byte(66 + group) >> (at % 8)) & 1) << 8);
        return &iq3_s_codebook[4 * entry];
      };
      return {four(2 * index), four((2 * index) + 1), byte(74 + index), nibble(106, group)};
    }
  }
}

// Four codes, a byte for each.
uint32_t codes_of(const char* digits, uint32_t signs) {
  const uint32_t sizes = word_at<uint32_t>(reinterpret_cast<const std::byte*>(digits), 0);
  // The product has bit n of the signs at the bottom of byte n.
  const uint32_t spread = ((signs & 15) * 0x00204081U) & 0x01010101U;
  return (sizes & 0x07070707U) | (spread << 3);
}

}  // namespace

const LevelTable* widened_levels(Type type) {
  if (type == Type::iq3_s) return &iq3_s_levels;
  if (type == Type::iq3_xxs) return &iq3_xxs_levels;
  const bool is_iq2 = type == Type::iq2_xxs || type == Type::iq2_xs || type == Type::iq2_s;
  return is_iq2 ? &iq2_levels : nullptr;
}

WidenedBlock widen_block(Type type, const std::byte* block) {
  WidenedBlock widened{.scale = float_from_f16(word_at<uint16_t>(block, 0))};
  if (type != Type::iq3_s) widened.scale /= type == Type::iq3_xxs ? 4 : 8;
  std::array<uint64_t, 16> codes{};
  for (size_t index = 0; index < 32; ++index) {
    const EightWeights eight = read_eight(type, block, index);
    const size_t shift = index % 4 / 2 * 4;
    const uint64_t last = codes_of(eight.last, eight.signs >> 4);
    codes[(index / 4 * 2) + (index % 2)] |= (codes_of(eight.first, eight.signs) | (last << 32))
                                            << shift;
    widened.factors[index / 4] |= eight.factor << shift;
  }
  std::memcpy(widened.codes.data(), codes.data(), sizeof(codes));
  return widened;
}

}  // namespace shardlm::gguf
