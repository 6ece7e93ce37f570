#include "cli/command_line.h"

#include <fmt/format.h>
#include <CLI/CLI.hpp>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/version.h"
#include "launch/output.h"

namespace shardlm {
namespace {

// CLI11 reads "[[aa]]" as "[a]", and takes the next argument as the value of "--flag=". A last
// character that no argument can contain keeps it from both.
std::vector<std::string> guarded_in_reverse(std::span<const std::string> arguments) {
  std::vector<std::string> guarded(arguments.rbegin(), arguments.rend());
  for (std::string& argument : guarded) {
    if (argument.ends_with(']') || argument.ends_with('=')) argument += '\0';
  }
  return guarded;
}

std::string unguarded(const std::string& value) {
  return value.substr(0, value.find('\0'));
}

void declare(CLI::App& app, const Flags::Flag& flag) {
  if (flag.takes == Flags::Takes::nothing) {
    app.add_flag(flag.help.name)->description(flag.help.text)->disable_flag_override();
    return;
  }
  CLI::Option* option = app.add_option(flag.help.name)->description(flag.help.text);
  option->option_text(flag.help.value_name)->take_all();
  if (flag.takes == Flags::Takes::optional_value) option->expected(0, 1);
}

// Job scripts preset these, and then pass their own arguments on. They say only how the work is
// done.
bool may_be_overridden(std::string_view name) {
  return name == "--threads" || name == "--strategy" || name == "--save-every";
}

void apply(const CLI::App& app, const Flags::Flag& flag) {
  const std::vector<std::string>& values = app.get_option(flag.help.name)->results();
  const bool takes_one =
      flag.takes == Flags::Takes::one_value || flag.takes == Flags::Takes::optional_value;
  for (const std::string& value : values) {
    if (takes_one && value != values.front() && !may_be_overridden(flag.help.name)) {
      throw InputError("{} is given more than once, as '{:.60}' and as '{:.60}'; {}",
                       flag.help.name, unguarded(values.front()), unguarded(value),
                       flag.help.value_name.find(',') == std::string::npos
                           ? "keep the one that you mean"
                           : "give it once, with the whole list");
    }
    flag.set(unguarded(value));
  }
}

std::string names_of(const Commands& commands) {
  std::string names;
  for (const auto& command : commands) {
    names += (names.empty() ? "" : ", ") + command->usage().name;
  }
  return names;
}

}  // namespace

Command* parse_command_line(const Commands& commands, std::span<const std::string> arguments) {
  CLI::App app("Runs Hugging Face language models on any number of ranks.", "shardlm");
  app.set_version_flag("--version", fmt::format("shardlm {}", program_version()),
                       "Print the version and exit");
  app.require_subcommand(0, 1)->allow_extras();
  app.footer("`shardlm SUBCOMMAND --help` lists a subcommand's flags.");

  std::vector<Flags> flags(commands.size());
  std::vector<CLI::App*> parsers;
  for (size_t index = 0; index < commands.size(); ++index) {
    const Usage usage = commands[index]->usage();
    parsers.push_back(app.add_subcommand(usage.name, usage.summary));
    parsers.back()->footer("Example: " + usage.example);
    commands[index]->add_flags(flags[index]);
    for (const Flags::Flag& flag : flags[index].all()) {
      declare(*parsers.back(), flag);
    }
  }

  try {
    app.parse(guarded_in_reverse(arguments));
  } catch (const CLI::CallForHelp&) {
    print_output(app.help());
    return nullptr;
  } catch (const CLI::CallForVersion& version) {
    print_output(fmt::format("{}\n", version.what()));
    return nullptr;
  } catch (const CLI::ArgumentMismatch& error) {
    const std::string_view message = error.what();
    if (!message.ends_with("missing")) throw InputError(error.what());
    throw InputError("{} needs a value", message.substr(0, message.find(':')));
  } catch (const CLI::ParseError& error) {
    throw InputError(error.what());
  }

  const std::vector<std::string> unknown = app.remaining(/*recurse=*/true);
  for (size_t index = 0; index < commands.size(); ++index) {
    if (!parsers[index]->parsed()) continue;
    if (!unknown.empty()) {
      throw InputError("unexpected argument '{}'. `shardlm {} --help` lists the flags",
                       unguarded(unknown.front()), parsers[index]->get_name());
    }
    for (const Flags::Flag& flag : flags[index].all()) {
      apply(*parsers[index], flag);
    }
    return commands[index].get();
  }
  throw InputError("expected a subcommand ({}){}. See `shardlm --help`", names_of(commands),
                   unknown.empty() ? "" : fmt::format(", not '{}'", unguarded(unknown.front())));
}

}  // namespace shardlm
