#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "comm/exchange.h"
#include "support/input_error.h"

namespace shardlm {
namespace {

TEST(SingleCommunicator, GivesBackWhatItWasGivenWithoutMpi) {
  const auto alone = single_communicator();
  EXPECT_EQ(all_gather_values(*alone, 7), std::vector{7});
  EXPECT_EQ(all_gather_sequences(*alone, std::string("seven")), std::vector<std::string>{"seven"});
  EXPECT_EQ(all_gather_sequences(*alone, std::string()), std::vector<std::string>{""});
}

TEST(SingleCommunicator, AgreesWithItsOwnError) {
  const auto alone = single_communicator();
  EXPECT_THAT([&] { agree(*alone, [] { throw InputError("bad flag"); }); },
              refuses_with("bad flag"));
}

}  // namespace
}  // namespace shardlm
