#include "cli/advice.h"

#include <gmock/gmock.h>

#include <string>

#include "cli/commands.h"

namespace shardlm {
namespace {

TEST(Advice, ASubcommandKeepsOnlyWhatItCanFollow) {
  const std::string message = "a.jsonl: no targets. --dry-run shows the rows; raise --max-length";
  EXPECT_EQ(with_usable_advice(message, "train"), message);
  EXPECT_EQ(with_usable_advice(message, "scaling"), "a.jsonl: no targets; raise --max-length");
  EXPECT_EQ(with_usable_advice(message, "download"), "a.jsonl: no targets");
}

TEST(Advice, TheCauseAndWhatIsQuotedStay) {
  for (const char* message :
       {"there is no --hosts here", "too large. `shardlm plan --strategy ddp` shows why",
        R"(a bad row. It holds "this. And --port")", "no MPI. Give srun an --mpi"}) {
    EXPECT_EQ(with_usable_advice(message, "download"), message);
  }
}

TEST(Advice, HelpNamesOnlyTheSubcommandsOwnFlags) {
  for (const auto& command : all_commands()) {
    Flags flags;
    command->add_flags(flags);
    for (const Flags::Flag& flag : flags.all()) {
      const std::string help = flag.help.name + ". " + flag.help.text;
      EXPECT_EQ(with_usable_advice(help, command->usage().name), help) << command->usage().name;
    }
  }
}

}  // namespace
}  // namespace shardlm
