// GPT-2's alphabet, in which byte-level vocabularies write each byte as one printable letter.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

std::string spell_in_alphabet(std::string_view bytes);

// The bytes, unless the spelling has another letter.
std::optional<std::string> read_alphabet(std::string_view spelling);

}  // namespace shardlm
