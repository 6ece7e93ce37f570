// Tokenizes a text of any length. The tokenizer takes a hundred times its input's size in memory,
// so it gets the text in pieces.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// The ids of tokenizer.encode(text, true). The pieces overlap, and are joined only where both give
// the same tokens; a piece grows until there is such a place.
std::vector<int32_t> encode_in_pieces(const Tokenizer& tokenizer, std::string_view text,
                                      size_t piece_bytes = size_t{1} << 16);

}  // namespace shardlm
