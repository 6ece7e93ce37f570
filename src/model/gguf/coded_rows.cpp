#include "model/gguf/coded_rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "formats/gguf/blocks.h"

namespace shardlm {
namespace {

constexpr auto formats_by_type = std::to_array<std::pair<gguf::Type, WeightFormat>>({
    {gguf::Type::f32, WeightFormat::f32},       {gguf::Type::f16, WeightFormat::f16},
    {gguf::Type::bf16, WeightFormat::bf16},     {gguf::Type::q8_0, WeightFormat::q8_0},
    {gguf::Type::q5_1, WeightFormat::q5_1},     {gguf::Type::q5_0, WeightFormat::q5_0},
    {gguf::Type::q4_1, WeightFormat::q4_1},     {gguf::Type::q4_0, WeightFormat::q4_0},
    {gguf::Type::iq4_nl, WeightFormat::iq4_nl}, {gguf::Type::mxfp4, WeightFormat::mxfp4},
    {gguf::Type::q6_k, WeightFormat::q6_k},     {gguf::Type::q5_k, WeightFormat::q5_k},
    {gguf::Type::q4_k, WeightFormat::q4_k},     {gguf::Type::q3_k, WeightFormat::q3_k},
    {gguf::Type::q2_k, WeightFormat::q2_k},     {gguf::Type::iq4_xs, WeightFormat::iq4_xs},
    {gguf::Type::iq3_s, WeightFormat::iq3_s},   {gguf::Type::iq3_xxs, WeightFormat::iq3_xxs},
    {gguf::Type::iq2_s, WeightFormat::iq2},     {gguf::Type::iq2_xs, WeightFormat::iq2},
    {gguf::Type::iq2_xxs, WeightFormat::iq2},
});

void transpose_top_bits(std::byte* word) {
  uint32_t bits = 0;
  std::memcpy(&bits, word, sizeof(bits));
  for (int byte = 0; byte < 4; ++byte) {
    uint32_t own = (bits >> byte) & 0x11111111U;
    own = (own | (own >> 3)) & 0x03030303U;
    own = (own | (own >> 6)) & 0x000F000FU;
    word[byte] = static_cast<std::byte>(own | (own >> 12));
  }
}

// The sizes are constants, so that no copy is a call.
template <size_t ScaleBytes, size_t CodeBytes>
void code_pairs(std::span<const std::byte> blocks, std::byte* words) {
  constexpr size_t block_bytes = ScaleBytes + CodeBytes;
  for (size_t index = 0; index < blocks.size() / block_bytes; ++index) {
    const std::byte* block = &blocks[index * block_bytes];
    std::byte* pair = words + (index / 2 * (4 + (2 * CodeBytes)));
    std::byte* codes = pair + 4 + (index % 2 * CodeBytes);
    uint16_t scale = 0;
    std::memcpy(&scale, block, ScaleBytes);
    if constexpr (ScaleBytes == 1) scale = bf16_from_float(gguf::mxfp4_scale(scale));
    std::memcpy(pair + (index % 2 * sizeof(scale)), &scale, sizeof(scale));
    std::memcpy(codes, block + ScaleBytes, CodeBytes);
    if constexpr (CodeBytes == 20) transpose_top_bits(codes);
  }
}

void code_long_blocks(gguf::Type type, std::span<const std::byte> blocks, std::byte* words) {
  const int64_t block_bytes = traits_of(type).block_bytes;
  const int64_t coded_bytes = traits_of(format_for(type)).coded_words * 4;
  const bool widens = gguf::widened_levels(type) != nullptr;
  for (; !blocks.empty(); blocks = blocks.subspan(block_bytes), words += coded_bytes) {
    if (widens) {
      const gguf::WidenedBlock widened = widen_block(type, blocks.data());
      std::memcpy(words, &widened, sizeof(widened));
    } else {
      std::memset(words + coded_bytes - 4, 0, 4);
      std::memcpy(words, blocks.data(), block_bytes);
    }
  }
}

}  // namespace

WeightFormat format_for(gguf::Type type) {
  return std::ranges::find(formats_by_type, type, [](auto pair) { return pair.first; })->second;
}

bool needs_no_coding(gguf::Type type) {
  using enum gguf::Type;
  return type == q2_k || type == q4_k || type == q5_k || type == iq4_xs;
}

void code_row(gguf::Type type, std::span<const std::byte> blocks, std::span<std::byte> words) {
  const gguf::TypeTraits& traits = traits_of(type);
  if (traits.block_columns == block_columns) return code_long_blocks(type, blocks, words.data());
  std::ranges::fill(words.last(traits_of(format_for(type)).coded_words * 4), std::byte{0});
  switch (type) {
    case gguf::Type::q8_0:
      return code_pairs<2, 32>(blocks, words.data());
    case gguf::Type::q5_0:
      return code_pairs<2, 20>(blocks, words.data());
    case gguf::Type::q4_0:
    case gguf::Type::iq4_nl:
      return code_pairs<2, 16>(blocks, words.data());
    case gguf::Type::mxfp4:
      return code_pairs<1, 16>(blocks, words.data());
    default:
      std::ranges::copy(blocks, words.begin());
  }
  if (type != gguf::Type::q5_1) return;
  for (size_t offset = 4; offset < blocks.size(); offset += traits.block_bytes) {
    transpose_top_bits(&words[offset]);
  }
}

void uncode_mxfp4_row(std::span<const std::byte> words, std::span<std::byte> blocks) {
  constexpr size_t code_bytes = 16;
  for (size_t index = 0; index < blocks.size() / (1 + code_bytes); ++index) {
    const std::byte* pair = &words[index / 2 * (4 + (2 * code_bytes))];
    std::byte* block = &blocks[index * (1 + code_bytes)];
    uint16_t scale = 0;
    std::memcpy(&scale, pair + (index % 2 * sizeof(scale)), sizeof(scale));
    // The two smallest scales are subnormal.
    block[0] = static_cast<std::byte>(scale < 0x80 ? scale >> 6 : (scale >> 7) + 1);
    std::memcpy(block + 1, pair + 4 + (index % 2 * code_bytes), code_bytes);
  }
}

}  // namespace shardlm
