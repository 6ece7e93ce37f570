#include "cli/advice.h"

#include <algorithm>
#include <functional>
#include <set>
#include <vector>

#include "cli/commands.h"

namespace shardlm {
namespace {

using NameSet = std::set<std::string, std::less<>>;

NameSet flags_of_others(std::string_view subcommand) {
  NameSet others;
  NameSet own;
  for (const auto& command : all_commands()) {
    Flags flags;
    command->add_flags(flags);
    NameSet& names = command->usage().name == subcommand ? own : others;
    for (const Flags::Flag& flag : flags.all()) {
      names.insert(flag.help.name);
    }
  }
  std::erase_if(others, [&](const std::string& name) { return own.empty() || own.contains(name); });
  return others;
}

struct Clause {
  // With the ". " or "; " before it.
  std::string_view text;
  std::vector<std::string_view> flags;
};

std::vector<Clause> clauses_of(std::string_view message) {
  std::vector<Clause> clauses(1);
  size_t start = 0;
  for (size_t index = 0; index < message.size(); ++index) {
    const std::string_view rest = message.substr(index);
    if (rest.starts_with('`') || rest.starts_with('"')) {
      if (const size_t end = rest.find(rest.front(), 1); end != std::string_view::npos)
        index += end;
    } else if (rest.starts_with(". ") || rest.starts_with("; ")) {
      clauses.back().text = message.substr(start, index - start);
      clauses.emplace_back();
      start = index;
    } else if (rest.starts_with(" --")) {
      const size_t end = rest.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-", 1);
      clauses.back().flags.push_back(rest.substr(0, end).substr(1));
    }
  }
  clauses.back().text = message.substr(start);
  return clauses;
}

}  // namespace

std::string with_usable_advice(std::string_view message, std::string_view subcommand) {
  if (message.find(" --") == std::string_view::npos) return std::string(message);
  const NameSet foreign = flags_of_others(subcommand);
  const auto is_foreign = [&](std::string_view flag) { return foreign.contains(flag); };
  std::string kept;
  for (const Clause& clause : clauses_of(message)) {
    if (kept.empty() || std::ranges::none_of(clause.flags, is_foreign)) kept += clause.text;
  }
  return kept;
}

}  // namespace shardlm
