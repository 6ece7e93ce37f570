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

// In the order of weight_formats. q6 is only for the head of a q4 model.
enum class WeightFormat { f32, bf16, q8, q6, q4 };

// What a device may do to a normalized input before it multiplies it.
enum class InputRounding {
  none,
  bf16,
  // Mixes each block and rounds it to 8 bits, as device/quantization.h says.
  mixed_blocks,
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
};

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

// The narrowest type of input that loses nothing more than the format's own rounding does.
constexpr DType activation_dtype(WeightFormat format) {
  return traits_of(format).input == InputRounding::none ? DType::f32 : DType::bf16;
}

}  // namespace shardlm
