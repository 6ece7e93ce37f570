#include "base/parsing.h"

#include <fmt/format.h>
#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace shardlm {
namespace {

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(' ');
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(' ') - first + 1);
}

// Bounds such as 1000000 read better in full than as 1e+06.
std::string in_full(double value) {
  return fmt::format("{:.15g}", value);
}

template <class Number>
Number parse(std::string_view text, Bounds bounds, std::string_view kind) {
  std::string_view digits = trimmed(text);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number value{};
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
  const auto real = static_cast<double>(value);
  if (error == std::errc{} && end == digits.end() && real >= bounds.least && real <= bounds.most) {
    return value;
  }
  throw InputError("expected {} from {} to {}, not '{}'", kind, in_full(bounds.least),
                   in_full(bounds.most), text);
}

}  // namespace

int64_t parse_integer(std::string_view text, Bounds bounds) {
  return parse<int64_t>(text, bounds, "a whole number");
}

double parse_real(std::string_view text, Bounds bounds) {
  return parse<double>(text, bounds, "a number");
}

size_t parse_choice(std::string_view text, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, text);
  if (found != names.end()) return found - names.begin();
  std::string listed;
  for (const std::string& name : names) {
    if (!listed.empty()) listed += &name == &names.back() ? " or " : ", ";
    listed += name;
  }
  throw InputError("expected {}, not '{}'", listed, text);
}

std::vector<std::string_view> split_at_commas(std::string_view text) {
  std::vector<std::string_view> items;
  while (true) {
    const size_t comma = text.find(',');
    items.push_back(text.substr(0, comma));
    if (comma == std::string_view::npos) return items;
    text.remove_prefix(comma + 1);
  }
}

}  // namespace shardlm
