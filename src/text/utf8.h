// Checks and repairs UTF-8.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardlm {

constexpr std::string_view replacement_character = "\xEF\xBF\xBD";

// The bytes before the first that is not part of a whole character.
size_t valid_utf8_size(std::string_view text);

// Throws InputError with the offset of the first bad byte. `what` names the text in that message.
void require_utf8(std::string_view text, std::string_view what);

// Removes and returns all of `bytes` but an unfinished character at its end. Bytes that can never
// be part of a character become U+FFFD, as in Python and Rust.
std::string take_whole_characters(std::string& bytes);

}  // namespace shardlm
