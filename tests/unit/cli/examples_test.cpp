// The example that each subcommand's --help ends with.
#include <wordexp.h>

#include <gmock/gmock.h>

#include "cli/command_line.h"
#include "cli/commands.h"

namespace shardlm {
namespace {

std::vector<std::string> shell_words(const std::string& line) {
  wordexp_t parsed{};
  if (wordexp(line.c_str(), &parsed, WRDE_NOCMD) != 0) return {};
  std::vector<std::string> words(parsed.we_wordv, parsed.we_wordv + parsed.we_wordc);
  wordfree(&parsed);
  return words;
}

TEST(Help, HasAnExampleThatItsSubcommandAccepts) {
  const Commands commands = all_commands();
  for (const auto& command : commands) {
    const Usage usage = command->usage();
    const std::vector<std::string> words = shell_words(usage.example);
    ASSERT_THAT(words, testing::Not(testing::IsEmpty())) << usage.example;
    EXPECT_EQ(words.front(), "shardlm");
    EXPECT_EQ(parse_command_line(commands, std::span(words).subspan(1)), command.get())
        << usage.example;
  }
}

}  // namespace
}  // namespace shardlm
