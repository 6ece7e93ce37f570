#include "cli/command_line.h"

#include <gtest/gtest.h>

#include "launch/failure.h"
#include "support/input_error.h"

namespace shardlm {
namespace {

using Words = std::vector<std::string>;

struct Sample final : Command {
  Usage usage() const override { return {"sample", "", ""}; }
  void run(Launcher& /*launcher*/) override {}

  void add_flags(Flags& flags) override {
    job.add_to(flags);
    add_json_flag(flags, json);
    flags.add_text({"--prompt", "TEXT", "A text"}, prompt);
    flags.add_texts({"--stop", "TEXT", "Several texts"}, stops);
  }

  JobFlags job;
  bool json = false;
  std::optional<std::string> prompt;
  Words stops;
};

Sample parse(Words words) {
  Commands commands;
  commands.push_back(std::make_unique<Sample>());
  words.insert(words.begin(), "sample");
  return dynamic_cast<Sample&>(*parse_command_line(commands, words));
}

TEST(CommandLine, KeepsTextAsItWasTyped) {
  const Words texts{"",     " a ", "[INST]", "[a,b]", "[[aa]]", "[[]]",   "{}",  "%%",   "x=",
                    "a\nb", "-5",  "--json", "--",    "++",     "sample", "'q'", "\xff", "-h"};
  for (const std::string& text : texts) {
    EXPECT_EQ(parse({"--prompt", text}).prompt, text);
    EXPECT_EQ(parse({"--prompt=" + text, "--json"}).prompt, text);
    EXPECT_EQ(parse({"--stop", text, "--stop", text}).stops, (Words{text, text}));
  }
}

TEST(CommandLine, RefusesASecondValueThatWouldReplaceTheFirst) {
  for (const Words& words : {Words{"--prompt", "1", "--prompt=2"}, Words{"--ranks=1", "--ranks=2"},
                             Words{"--split", "1", "--json", "--split", "2"}}) {
    EXPECT_THAT([&] { parse(words); }, refuses_with("more than once, as '1' and as '2'"));
  }
}

TEST(CommandLine, LetsAScriptsCallerOverrideItsThreads) {
  EXPECT_EQ(parse({"--threads", "1", "--threads", "3"}).job.threads, 3);
}

TEST(CommandLine, TakesTheSameValueTwice) {
  const Sample sample = parse({"--split", "2, 0.5", "--json", "--split", "2, 0.5", "--json"});
  EXPECT_EQ(sample.job.cut.split, (std::vector{2.0, 0.5}));
  EXPECT_TRUE(sample.json);
}

TEST(CommandLine, NamesTheFlagThatHasABadValue) {
  const std::vector<Words> cases{
      {"--ranks", "0"},     {"--ranks", "2.5"},  {"--ranks", "99999999999999999999"},
      {"--ranks", ""},      {"--ranks", "2x"},   {"--threads", "-1"},
      {"--split", "1,0"},   {"--split", "1,,2"}, {"--split", "nan"},
      {"--split", "1,inf"}, {"--device", "tpu"}, {"--rank-timeout", "0"},
      {"--isa", "sse"},     {"--prompt"},        {"--rnaks", "2"}};
  for (const Words& words : cases) {
    EXPECT_THAT([&] { parse(words); }, refuses_with(words.front())) << words.back();
  }
}

TEST(CommandLine, TakesTheRankCountFromTheSplit) {
  EXPECT_EQ(parse({}).job.cut.rank_count(), std::nullopt);
  EXPECT_EQ(parse({"--split", "2,1,1"}).job.cut.rank_count(), 3);
  EXPECT_THAT([] { parse({"--split", "2,1,1", "--ranks", "2"}).job.cut.rank_count(); },
              refuses_with("expected 2, not 3"));
}

TEST(ErrorLine, IsOneLineThatCannotSteerTheTerminal) {
  EXPECT_EQ(error_line({2, "no file 'a\nb\x1b[2J'\n"}), "shardlm: no file 'a\\nb\\x1b[2J'\n");
  EXPECT_EQ(error_line({130, ""}), "");
}

}  // namespace
}  // namespace shardlm
