// A GGUF tensor's rows as a coded WeightFormat has them: the same values, in whole words of 4
// bytes.
//
//   Q2_K to Q6_K, IQ4_XS    each block as it is, padded to a word
//   Q4_1, Q5_1              each block as it is
//   Q8_0, Q5_0, Q4_0,       two blocks together: a word with both scales, then each one's codes.
//   IQ4_NL, MXFP4           MXFP4's scales become the upper halves of f32
//   IQ2 and IQ3 types       a gguf::WidenedBlock
//
// Q5_0 and Q5_1 have the top bit of column 4q + b as bit q of byte b. Blocks of 32 are padded to a
// pair with zeros.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "device/weight_format.h"
#include "formats/gguf/types.h"

namespace shardlm {

// The one that holds its values exactly.
WeightFormat format_for(gguf::Type type);

// Whether rows of that type are coded rows already.
bool needs_no_coding(gguf::Type type);

void code_row(gguf::Type type, std::span<const std::byte> blocks, std::span<std::byte> words);

// The inverse, for MXFP4.
void uncode_mxfp4_row(std::span<const std::byte> words, std::span<std::byte> blocks);

}  // namespace shardlm
