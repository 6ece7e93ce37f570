#include "text/grammar/pattern_terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "text/grammar/lark_rules.h"

namespace shardlm {
namespace {

// Each option of a group has a copy of what follows it.
constexpr size_t max_terminal_bytes = 32'768;
constexpr size_t max_pattern_bytes = 2048;

using Terminal = std::optional<std::string>;

// The size of the escape, class, group or byte that the pattern starts with.
size_t atom_size(std::string_view pattern) {
  int depth = 0;
  bool in_class = false;
  for (size_t index = 0; index < pattern.size(); ++index) {
    const char byte = pattern[index];
    if (byte == '\\') {
      ++index;
    } else if (in_class || byte == '[') {
      in_class = byte != ']';
    } else if (byte == '(' || byte == ')') {
      depth += byte == '(' ? 1 : -1;
    }
    if (depth <= 0 && !in_class) return std::min(index + 1, pattern.size());
  }
  return pattern.size();
}

std::vector<std::string_view> options_of(std::string_view pattern) {
  std::vector<std::string_view> options;
  size_t begin = 0;
  for (size_t index = 0; index < pattern.size(); index += atom_size(pattern.substr(index))) {
    if (pattern[index] != '|') continue;
    options.push_back(pattern.substr(begin, index - begin));
    begin = index + 1;
  }
  options.push_back(pattern.substr(begin));
  return options;
}

// Whether one of these is in the pattern, outside of classes and escapes.
bool has_any(std::string_view pattern, std::initializer_list<std::string_view> signs) {
  while (!pattern.empty()) {
    if (std::ranges::any_of(signs, [&](auto sign) { return pattern.starts_with(sign); })) {
      return true;
    }
    pattern.remove_prefix(pattern.front() == '(' ? 1 : atom_size(pattern));
  }
  return false;
}

bool has_assertion(std::string_view pattern) {
  return has_any(pattern, {"^", "$", "(?=", "(?!"});
}

// In JavaScript's dialect, \d and \w are ASCII, and a class has no class within it.
std::string escape_in_rust(char letter) {
  if (letter == 'd') return "[0-9]";
  if (letter == 'D') return "[^0-9]";
  if (letter == 'w') return "[0-9A-Za-z_]";
  if (letter == 'W') return "[^0-9A-Za-z_]";
  return {'\\', letter};
}

std::string plain_terminal(std::string_view pattern) {
  if (pattern.empty()) return R"("")";
  std::string regex;
  bool in_class = false;
  for (size_t index = 0; index < pattern.size(); ++index) {
    const char byte = pattern[index];
    if (byte == '\\') {
      regex += escape_in_rust(++index < pattern.size() ? pattern[index] : '\\');
    } else if (byte == '/' || byte == '\n' ||
               (in_class && (byte == '[' || byte == '&' || byte == '~'))) {
      regex += fmt::format("\\x{:02x}", static_cast<int>(byte));
    } else {
      regex += byte;
      in_class = in_class ? byte != ']' : byte == '[';
    }
  }
  return '/' + regex + '/';
}

// In these, `after` is the terminal of what follows the pattern, to the end of the text.
Terminal any_option(std::string_view pattern, const std::string& after, bool at_start);

Terminal sequence(std::string_view pattern, const std::string& after, bool at_start) {
  size_t plain = 0;
  for (size_t size = 0; plain < pattern.size(); plain += size) {
    size = atom_size(pattern.substr(plain));
    if (has_assertion(pattern.substr(plain, size))) break;
  }
  if (plain > 0) {
    const Terminal rest = sequence(pattern.substr(plain), after, /*at_start=*/false);
    if (!rest) return std::nullopt;
    return fmt::format("({} {})", plain_terminal(pattern.substr(0, plain)), *rest);
  }
  if (pattern.empty()) return after;

  const std::string_view atom = pattern.substr(0, atom_size(pattern));
  pattern.remove_prefix(atom.size());
  if (atom == "^") return at_start ? sequence(pattern, after, at_start) : std::nullopt;
  const bool is_optional = pattern.starts_with('?');
  const bool looks_ahead = atom.starts_with("(?=") || atom.starts_with("(?!");
  if (is_optional) pattern.remove_prefix(1);
  if (pattern.find_first_of("*+{?") == 0 || atom.starts_with("(?<")) return std::nullopt;
  const Terminal rest = sequence(pattern, after, at_start && looks_ahead);
  if (!rest) return std::nullopt;
  if (atom == "$") return fmt::format(R"(("" & {}))", *rest);
  if (!atom.ends_with(')')) return std::nullopt;

  const size_t opening = atom.starts_with("(?") ? 3 : 1;
  const std::string_view inside = atom.substr(opening, atom.size() - opening - 1);
  Terminal group = any_option(inside, looks_ahead ? "TEXT" : *rest, at_start);
  if (!group) return std::nullopt;
  if (looks_ahead) group = fmt::format("({}{} & {})", atom[2] == '!' ? "~" : "", *group, *rest);
  if (is_optional) group = lark_choice(std::vector{*group, *rest});
  return group->size() > max_terminal_bytes ? std::nullopt : group;
}

Terminal any_option(std::string_view pattern, const std::string& after, bool at_start) {
  std::vector<std::string> options;
  for (const std::string_view option : options_of(pattern)) {
    Terminal terminal = sequence(option, after, at_start);
    if (!terminal) return std::nullopt;
    options.push_back(std::move(*terminal));
  }
  return lark_choice(options);
}

}  // namespace

bool has_lookahead(std::string_view pattern) {
  return has_any(pattern, {"(?=", "(?!"});
}

std::optional<std::string> pattern_terminal(std::string_view pattern) {
  if (pattern.size() > max_pattern_bytes || has_any(pattern, {"(?<=", "(?<!"})) return std::nullopt;
  std::vector<std::string> options;
  for (const std::string_view option : options_of(pattern)) {
    const Terminal terminal = sequence(option, "TEXT", /*at_start=*/true);
    if (!terminal) return std::nullopt;
    options.push_back(has_any(option, {"^"}) ? *terminal : "TEXT " + *terminal);
  }
  return lark_choice(options);
}

}  // namespace shardlm
