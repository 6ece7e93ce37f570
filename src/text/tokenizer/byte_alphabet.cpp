#include "text/tokenizer/byte_alphabet.h"

#include <algorithm>
#include <array>

namespace shardlm {
namespace {

// Printable Latin-1 stands for itself, and the rest follow from U+0100 on.
constexpr std::array<unsigned, 256> alphabet = [] {
  std::array<unsigned, 256> letters{};
  unsigned next = 0x100;
  for (unsigned byte = 0; byte < letters.size(); ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = printable ? byte : next++;
  }
  return letters;
}();

}  // namespace

std::string spell_in_alphabet(std::string_view bytes) {
  std::string spelling;
  for (const unsigned char byte : bytes) {
    const unsigned letter = alphabet[byte];
    if (letter >= 0x80) spelling += static_cast<char>(0xC0U | (letter >> 6U));
    spelling += static_cast<char>(letter < 0x80 ? letter : 0x80U | (letter & 0x3FU));
  }
  return spelling;
}

std::optional<std::string> read_alphabet(std::string_view spelling) {
  std::string bytes;
  for (size_t index = 0; index < spelling.size(); ++index) {
    unsigned letter = static_cast<unsigned char>(spelling[index]);
    if (letter >= 0xE0) return std::nullopt;
    if (letter >= 0x80) {
      letter = ((letter & 0x1FU) << 6U) | (static_cast<unsigned char>(spelling[++index]) & 0x3FU);
    }
    const auto byte = std::ranges::find(alphabet, letter) - alphabet.begin();
    if (byte == std::ssize(alphabet)) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

}  // namespace shardlm
