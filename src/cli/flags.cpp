#include "cli/flags.h"

#include <fmt/format.h>
#include <algorithm>

#include "base/error.h"

namespace shardlm {

void Flags::add(FlagHelp help, Setter set, Takes takes) {
  auto set_or_blame = [name = help.name, set = std::move(set)](const std::string& text) {
    try {
      set(text);
    } catch (const InputError& error) {
      throw InputError("{}: {}", name, error.what());
    }
  };
  flags_.push_back({std::move(help), takes, std::move(set_or_blame)});
}

void Flags::adopt(const Flags& group, const FlagNames& left_out) {
  for (const Flag& flag : group.all()) {
    if (!left_out.contains(flag.help.name)) flags_.push_back(flag);
  }
}

void Flags::adopt_noting(const Flags& group, FlagNames& given) {
  for (Flag flag : group.all()) {
    flag.set = [&given, name = flag.help.name, set = flag.set](const std::string& text) {
      set(text);
      given.insert(name);
    };
    flags_.push_back(std::move(flag));
  }
}

void Flags::replace_help(const FlagHelp& help) {
  for (Flag& flag : flags_) {
    if (flag.help.name == help.name) flag.help = help;
  }
}

void Flags::add_switch(std::string name, std::string text, bool& target) {
  const auto set = [&target](const std::string& /*text*/) { target = true; };
  add({std::move(name), "", std::move(text)}, set, Takes::nothing);
}

void Flags::add_text(FlagHelp help, std::string& target) {
  if (!target.empty()) help.text += fmt::format(" (default: {})", target);
  add(std::move(help), [&target](const std::string& text) { target = text; });
}

void Flags::add_text(FlagHelp help, std::optional<std::string>& target) {
  add(std::move(help), [&target](const std::string& text) { target = text; });
}

void Flags::add_texts(FlagHelp help, std::vector<std::string>& target) {
  const auto append = [&target](const std::string& text) { target.push_back(text); };
  add(std::move(help), append, Takes::many_values);
}

}  // namespace shardlm
