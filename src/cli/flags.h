// The flags of a subcommand, as plain data. Each is bound to a variable, whose value on binding is
// the default. Setting one must have no other effect: every rank parses the command line again.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/parsing.h"
#include "train/deepspeed/config.h"

namespace shardlm {

// How --help shows a flag: {"--seed", "N", "Seed of the sampler"}. A name without dashes is a
// positional argument.
struct FlagHelp {
  std::string name;
  std::string value_name;
  std::string text;
};

class Flags {
 public:
  using Setter = std::function<void(const std::string&)>;
  // Only a flag that takes many values may be given again with another.
  enum class Takes { nothing, one_value, optional_value, many_values };

  struct Flag {
    FlagHelp help;
    Takes takes = Takes::one_value;
    Setter set;
  };

  // An InputError from `set` is reported under the flag's name. A value left out is empty.
  void add(FlagHelp help, Setter set, Takes takes = Takes::one_value);

  // These two take the flags that another Flags made. With the second, each that is then given
  // puts its name in `given`.
  void adopt(const Flags& group, const FlagNames& left_out = {});
  void adopt_noting(const Flags& group, FlagNames& given);

  void add_switch(std::string name, std::string text, bool& target);

  void add_text(FlagHelp help, std::string& target);
  void add_text(FlagHelp help, std::optional<std::string>& target);
  // The flag may be given several times.
  void add_texts(FlagHelp help, std::vector<std::string>& target);

  template <class Number>
  void add_number(FlagHelp help, Number& target, Bounds bounds) {
    // 1000000 reads better in full than as 1e+06.
    help.text += fmt::format(" (default: {:.15g})", static_cast<double>(target));
    add(std::move(help), [&target, bounds](const std::string& text) {
      target = parse_number<Number>(text, bounds);
    });
  }

  template <class Number>
  void add_number(FlagHelp help, std::optional<Number>& target, Bounds bounds) {
    add(std::move(help), [&target, bounds](const std::string& text) {
      target = parse_number<Number>(text, bounds);
    });
  }

  // One or more numbers with commas between them.
  template <class Number>
  void add_numbers(FlagHelp help, std::vector<Number>& target, Bounds bounds) {
    add(std::move(help), [&target, bounds](const std::string& text) {
      target.clear();
      for (const std::string_view item : split_at_commas(text)) {
        target.push_back(parse_number<Number>(item, bounds));
      }
    });
  }

  // One of `values`, each known by its name_of(). `target` is a Value or an optional one.
  template <class Value, class Target>
  void add_choice(FlagHelp help, Target& target, const std::vector<Value>& values) {
    std::vector<std::string> names;
    names.reserve(values.size());
    for (const Value value : values) {
      names.emplace_back(name_of(value));
    }
    add(std::move(help), [&target, values, names](const std::string& text) {
      target = values[parse_choice(text, names)];
    });
  }

  // For a shared flag that means something else in one subcommand.
  void replace_help(const FlagHelp& help);

  const std::vector<Flag>& all() const { return flags_; }

 private:
  std::vector<Flag> flags_;
};

// The Setter of a flag that names a file or folder. `target` is a path or an optional one.
template <class Target>
Flags::Setter path_setter(Target& target) {
  return [&target](const std::string& text) {
    if (text.empty()) throw InputError("expected a path, not an empty text");
    target = text;
  };
}

}  // namespace shardlm
