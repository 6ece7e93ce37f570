// Small questions about UTF-8 text.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

namespace shardlm {

constexpr std::string_view white_space = " \t\r\n";
constexpr std::string_view utf8_byte_order_mark = "\xEF\xBB\xBF";

constexpr bool is_white_space(char character) {
  return white_space.find(character) != std::string_view::npos;
}

constexpr std::string_view trim_end(std::string_view text) {
  return text.substr(0, text.find_last_not_of(white_space) + 1);
}

constexpr std::string_view trim_start(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(white_space), text.size()));
}

constexpr std::string_view trim(std::string_view text) {
  return trim_start(trim_end(text));
}

// Of ASCII letters alone.
inline std::string lower_case(std::string_view text) {
  std::string lowered(text);
  for (char& letter : lowered) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lowered;
}

// Where the character that holds the byte at `offset` starts. Past the end, the text's size.
constexpr size_t character_start(std::string_view text, size_t offset) {
  if (offset >= text.size()) return text.size();
  const size_t earliest = offset - std::min<size_t>(offset, 3);
  while (offset > earliest && (static_cast<unsigned char>(text[offset]) & 0xC0U) == 0x80U)
    --offset;
  return offset;
}

// The bytes of the whole characters with which both texts start.
constexpr size_t common_start(std::string_view one, std::string_view other) {
  return character_start(one, std::ranges::mismatch(one, other).in1 - one.begin());
}

}  // namespace shardlm
