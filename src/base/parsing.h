// Reads numbers, choices and lists from a setting's text.
#pragma once

#include <concepts>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

// The least and the greatest value allowed.
struct Bounds {
  double least = 0;
  double most = 0;
};

// These throw InputError, worded to follow a setting's name.
int64_t parse_integer(std::string_view text, Bounds bounds);
double parse_real(std::string_view text, Bounds bounds);
size_t parse_choice(std::string_view text, const std::vector<std::string>& names);

std::vector<std::string_view> split_at_commas(std::string_view text);

template <class Number>
Number parse_number(std::string_view text, Bounds bounds) {
  if constexpr (std::integral<Number>) {
    return static_cast<Number>(parse_integer(text, bounds));
  } else {
    return static_cast<Number>(parse_real(text, bounds));
  }
}

}  // namespace shardlm
