#include "fuzz/mutator.h"

#include <algorithm>
#include <array>

namespace shardlm {
namespace {

using namespace std::string_view_literals;

constexpr size_t max_input_bytes = 16384;

constexpr auto odd_values = std::to_array<std::string_view>({"0",
                                                             "1",
                                                             "-1",
                                                             "2",
                                                             "3",
                                                             "255",
                                                             "4096",
                                                             "2147483647",
                                                             "2147483648",
                                                             "-2147483649",
                                                             "4294967296",
                                                             "4611686018427387904",
                                                             "9223372036854775807",
                                                             "-9223372036854775808",
                                                             "18446744073709551615",
                                                             "0.5",
                                                             "1e-320",
                                                             "1e39",
                                                             "-1e308",
                                                             "null",
                                                             "true",
                                                             "false",
                                                             "[]",
                                                             "{}",
                                                             "[[]]",
                                                             "[null]",
                                                             R"("")",
                                                             R"("auto")",
                                                             R"("\u0000")",
                                                             R"("#")",
                                                             R"json("(")json"});

constexpr auto odd_bytes = std::to_array<std::string_view>({"\0"sv,
                                                            "\n",
                                                            "\r",
                                                            "\r\n",
                                                            "\t",
                                                            " ",
                                                            ",",
                                                            ";",
                                                            ":",
                                                            "\"",
                                                            "\\",
                                                            "[",
                                                            "]",
                                                            "{",
                                                            "}",
                                                            "\xFF",
                                                            "\xC3",
                                                            "\xEF\xBB\xBF",
                                                            "\xF0\x9F\x98\x80",
                                                            "\\ud800"});

// The length of the value that `text` starts with.
size_t value_length(std::string_view text) {
  if (text.front() == '"') return std::min(text.find('"', 1), text.size() - 1) + 1;
  if (text.front() != '[' && text.front() != '{') {
    return std::min(text.find_first_of(",:]}\"\n"), text.size());
  }
  int depth = 0;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] == '[' || text[index] == '{') ++depth;
    if ((text[index] == ']' || text[index] == '}') && --depth == 0) return index + 1;
  }
  return text.size();
}

}  // namespace

std::string Mutator::next(std::span<const std::string> inputs) {
  std::string text = inputs[below(inputs.size())];
  do {
    change(text, inputs[below(inputs.size())]);
  } while (below(3) == 0);
  text.resize(std::min(text.size(), max_input_bytes));
  return text;
}

std::string_view Mutator::any_bytes(std::string_view text) {
  const size_t start = below(text.size() + 1);
  return text.substr(start, below(24));
}

// It follows one of JSON's separators, and so may also be a key.
std::string_view Mutator::any_value(std::string_view text) {
  const size_t separator = text.find_first_of(":,[{", below(text.size() + 1));
  const size_t start = text.find_first_not_of(" \n", separator + 1);
  if (start == std::string_view::npos) return text.substr(text.size());
  return text.substr(start, value_length(text.substr(start)));
}

void Mutator::change(std::string& text, std::string_view donor) {
  const auto replace = [&text](std::string_view part, std::string_view with) {
    text.replace(part.data() - text.data(), part.size(), std::string(with));
  };
  const std::string_view bytes = any_bytes(text);
  const std::string_view value = any_value(text);
  switch (below(12)) {
    case 0:
      return replace(bytes, "");
    case 1:
      return replace(bytes.substr(0, 1), std::string(1, static_cast<char>(below(256))));
    case 2:
      return replace(bytes.substr(0, below(2)), odd_bytes.at(below(odd_bytes.size())));
    case 3:
      return replace(bytes.substr(0, 0), any_bytes(donor));
    case 4:
      return replace(value, "[" + std::string(value) + "," + std::string(value) + "]");
    case 5:
    case 6:
    case 7:
      return replace(value, any_value(donor));
    default:
      return replace(value, odd_values.at(below(odd_values.size())));
  }
}

}  // namespace shardlm
