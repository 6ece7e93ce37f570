#include "text/utf8.h"

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace shardlm {
namespace {

enum class Form : uint8_t { whole, unfinished, invalid };

struct Character {
  Form form;
  size_t size;
};

Character first_character(std::string_view bytes) {
  const auto lead = static_cast<unsigned char>(bytes.front());
  if (lead < 0x80) return {Form::whole, 1};
  if (lead < 0xC2 || lead > 0xF4) return {Form::invalid, 1};
  size_t size = 2;
  if (lead >= 0xE0) size = 3;
  if (lead >= 0xF0) size = 4;

  // The second byte's range rules out overlong forms, surrogates and values past U+10FFFF.
  unsigned low = 0x80;
  unsigned high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xF4) high = 0x8F;
  for (size_t index = 1; index < size; ++index) {
    if (index == bytes.size()) return {Form::unfinished, index};
    const auto byte = static_cast<unsigned char>(bytes[index]);
    if (byte < low || byte > high) return {Form::invalid, index};
    low = 0x80;
    high = 0xBF;
  }
  return {Form::whole, size};
}

}  // namespace

size_t valid_utf8_size(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Character character = first_character(text.substr(size));
    if (character.form != Form::whole) break;
    size += character.size;
  }
  return size;
}

void require_utf8(std::string_view text, std::string_view what) {
  const size_t offset = valid_utf8_size(text);
  if (offset < text.size()) {
    throw InputError("{} is not valid UTF-8 at byte offset {} (0x{:02X}); convert it to UTF-8",
                     what, offset, static_cast<unsigned char>(text[offset]));
  }
}

std::string take_whole_characters(std::string& bytes) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const Character character = first_character(rest);
    if (character.form == Form::unfinished) break;
    text += character.form == Form::whole ? rest.substr(0, character.size) : replacement_character;
    rest.remove_prefix(character.size);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

}  // namespace shardlm
