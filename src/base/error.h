// The two kinds of failure: the user's input, and our own broken invariants.
#pragma once

#include <fmt/format.h>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace shardlm {

// Something that the user can put right. The message names the file or flag, the cause and,
// where there is one, the remedy.
class InputError : public std::runtime_error {
 public:
  explicit InputError(const std::string& message) : std::runtime_error(message) {}

  template <class First, class... Rest>
  InputError(fmt::format_string<First, Rest...> format, First&& first, Rest&&... rest)
      : InputError(fmt::format(format, std::forward<First>(first), std::forward<Rest>(rest)...)) {}
};

[[noreturn]] void throw_broken_invariant(std::string_view what, std::source_location where);

// Checks one of our own invariants, in release builds too.
inline void invariant(bool holds, std::string_view what,
                      std::source_location where = std::source_location::current()) {
  if (!holds) [[unlikely]] {
    throw_broken_invariant(what, where);
  }
}

}  // namespace shardlm
