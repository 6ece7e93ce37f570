#include "formats/data/json_rows.h"

#include "base/error.h"
#include "formats/files/characters.h"

namespace shardlm {
namespace {

// From a string's opening quote to its closing one, or to the line end or text end that comes
// first.
size_t string_end(std::string_view text, size_t index) {
  for (++index; index < text.size(); ++index) {
    if (text[index] == '"' || text[index] == '\n') return index;
    if (text[index] == '\\') ++index;
  }
  return text.size();
}

// A broken object ends where that shows, so that the parser reports it, and not the rows after it.
size_t object_size(std::string_view text) {
  int64_t depth = 0;
  char previous = ',';
  for (size_t index = 0; index < text.size(); ++index) {
    const char character = text[index];
    if (character == '"') {
      index = string_end(text, index);
      if (index == text.size() || text[index] == '\n') return index;
    } else if (character == '{') {
      const bool may_open = previous == ',' || previous == ':' || previous == '[';
      if (!may_open) return trim_end(text.substr(0, index)).size();
      ++depth;
    } else if (character == '}' && --depth == 0) {
      return index + 1;
    }
    if (character > ' ') previous = character;
  }
  return text.size();
}

}  // namespace

bool starts_like_json_rows(std::string_view text) {
  const auto skip = [&](char character) {
    text = trim_start(text);
    if (!text.starts_with(character)) return false;
    text.remove_prefix(1);
    return true;
  };
  skip('[');
  return skip('{') && skip('"');
}

ScannedSpan JsonRowScanner::operator()(std::string_view rest) {
  // Files that were joined may each have had a byte order mark.
  if (rest.starts_with(utf8_byte_order_mark)) return {.size = utf8_byte_order_mark.size()};
  const char first = rest.front();
  if (is_white_space(first) || first == ',') return {.size = 1};
  if (place_ == Place::after_array) {
    throw InputError(
        R"(text follows the array of rows. For one row a line, write each as {"messages": [...]})");
  }
  if (first == '{') {
    if (place_ == Place::start) place_ = Place::between_lines;
    return {.size = object_size(rest), .is_row = true};
  }
  if (first == '[' && place_ == Place::start) {
    place_ = Place::inside_array;
  } else if (first == ']' && place_ == Place::inside_array) {
    place_ = Place::after_array;
  } else {
    throw InputError(R"(each row must be a JSON object, such as {"text": "..."})");
  }
  return {.size = 1};
}

}  // namespace shardlm
