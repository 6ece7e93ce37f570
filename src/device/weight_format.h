// The formats that a weight matrix can have, each described once. Every matrix has its own. A
// format's kernels are in its file under cpu/formats/, and those for GPUs under cuda/formats/.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "base/dtype.h"

namespace shardlm {

// In the order of weight_formats. Those from f16 on hold the values of a GGUF file as they are.
enum class WeightFormat {
  f32,
  bf16,
  q8,
  q6,
  q4,
  f16,
  q8_0,
  q5_1,
  q5_0,
  q4_1,
  q4_0,
  iq4_nl,
  mxfp4,
  q6_k,
  q5_k,
  q4_k,
  q3_k,
  q2_k,
  iq4_xs,
  iq3_s,
  iq3_xxs,
  iq2,
};

// What a device may do to a normalized input before it multiplies it.
enum class InputRounding {
  none,
  bf16,
  // Mixes each block and rounds it to 8 bits, as device/quantization.h says.
  mixed_blocks,
  // Rounds it to 8 bits, on a scale for each 32 columns, or for each block if rows are padded to
  // blocks. llama.cpp does the same. For many tokens, a GPU instead rounds both it and the weights
  // to bf16.
  plain_groups,
};

// A row that is mixed is padded to whole groups, and cut into blocks. The last may be short.
constexpr int64_t group_columns = 64;
constexpr int64_t block_columns = 256;

struct FormatTraits {
  std::string_view name;
  // For each weight, without the scales.
  int code_bits = 0;
  InputRounding input = InputRounding::none;
  // A row is padded to a multiple of this.
  int64_t padding_columns = 0;
  // The weights' type, unless they are integer codes.
  std::optional<DType> element;
  // Otherwise the range of the codes.
  int lowest_code = 0;
  int highest_code = 0;
  // Beside its codes, a row has a word of 4 bytes for each so many columns. 0: it has none.
  int64_t columns_per_scale = 0;
  int64_t columns_per_factor_word = 0;
  // Or it has this many words in all for each padding_columns, and comes ready in them.
  int64_t coded_words = 0;
};

// One of GGUF's quantized types. model/gguf/coded_rows.h says what its words hold.
constexpr FormatTraits coded_format(std::string_view name, int bits, int64_t columns,
                                    int64_t words) {
  return {.name = name,
          .code_bits = bits,
          .input = InputRounding::plain_groups,
          .padding_columns = columns,
          .coded_words = words};
}

inline constexpr std::array weight_formats{
    FormatTraits{"f32", 32, InputRounding::none, 8, DType::f32},
    FormatTraits{"bf16", 16, InputRounding::bf16, 8, DType::bf16},
    FormatTraits{"q8", 8, InputRounding::mixed_blocks, group_columns, {}, -127, 127, block_columns},
    FormatTraits{"q6", 6, InputRounding::mixed_blocks, group_columns, {}, -31, 31, block_columns},
    FormatTraits{"q4",
                 4,
                 InputRounding::mixed_blocks,
                 group_columns,
                 {},
                 -8,
                 7,
                 block_columns,
                 2 * group_columns},
    FormatTraits{"f16", 16, InputRounding::none, 8, DType::f16},
    coded_format("q8_0", 8, group_columns, 17),
    coded_format("q5_1", 5, group_columns, 12),
    coded_format("q5_0", 5, group_columns, 11),
    coded_format("q4_1", 4, group_columns, 10),
    coded_format("q4_0", 4, group_columns, 9),
    coded_format("iq4_nl", 4, group_columns, 9),
    coded_format("mxfp4", 4, group_columns, 9),
    coded_format("q6_k", 6, block_columns, 53),
    coded_format("q5_k", 5, block_columns, 44),
    coded_format("q4_k", 4, block_columns, 36),
    coded_format("q3_k", 3, block_columns, 28),
    coded_format("q2_k", 2, block_columns, 21),
    coded_format("iq4_xs", 4, block_columns, 34),
    coded_format("iq3_s", 4, block_columns, 35),
    coded_format("iq3_xxs", 4, block_columns, 35),
    coded_format("iq2", 4, block_columns, 35),
};

constexpr const FormatTraits& traits_of(WeightFormat format) {
  return weight_formats.at(static_cast<size_t>(format));
}

constexpr std::string_view name_of(WeightFormat format) {
  return traits_of(format).name;
}

constexpr int code_bits(WeightFormat format) {
  return traits_of(format).code_bits;
}

constexpr bool is_quantized(WeightFormat format) {
  return !traits_of(format).element;
}

// Its rows come ready from a file, and cannot be made from floats.
constexpr bool is_coded(WeightFormat format) {
  return traits_of(format).coded_words > 0;
}

// The narrowest type of input that loses nothing more than the format's own rounding does.
constexpr DType activation_dtype(WeightFormat format) {
  return traits_of(format).input == InputRounding::none ? DType::f32 : DType::bf16;
}

}  // namespace shardlm
