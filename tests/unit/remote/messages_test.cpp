#include "remote/messages.h"

#include <gmock/gmock.h>

#include <cmath>

namespace shardlm::remote {
namespace {

TEST(Messages, CarryARequestWithItsFormAndItsReplySoFar) {
  const ReplyForm form{.content_schema = "",
                       .tools = {{"f", "{}", true}},
                       .call_syntax = CallSyntax::gemma,
                       .thought = gemmas_thought,
                       .thought_budget = 0};
  const Request request{
      .prompt = {1, 70000},
      .sampling = {.top_p = 0.1F, .logit_bias = {{3, ruled_out}}, .seed = ~uint64_t{0}},
      .stop_strings = {std::string("a\0\xff", 3)},
      .form = std::make_shared<ReplyForm>(form),
      .owner = {.cache_salt = "salt", .adapter = 2},
      .reply_so_far = {{5, -1e-40F}}};

  const auto orders =
      decode<Orders>(encode(Orders{.starts = {{7, request, true}}, .cancels = {4}}));
  ASSERT_EQ(orders.starts.size(), 1U);
  const Request& got = orders.starts.front().request;
  EXPECT_EQ(got.prompt, request.prompt);
  EXPECT_EQ(got.sampling.top_p, 0.1F);
  EXPECT_EQ(got.sampling.logit_bias.at(0).bias, ruled_out);
  EXPECT_EQ(got.sampling.seed, request.sampling.seed);
  EXPECT_EQ(got.max_tokens, std::nullopt);
  EXPECT_EQ(got.stop_strings, request.stop_strings);
  EXPECT_EQ(got.owner.cache_tree(), "2:salt");
  EXPECT_EQ(got.reply_so_far, request.reply_so_far);
  EXPECT_EQ(got.form->content_schema, "");
  EXPECT_EQ(got.form->thought_budget, 0);
  EXPECT_EQ(got.form->thought.end, gemmas_thought.end);
  EXPECT_EQ(got.form->call_syntax, CallSyntax::gemma);
  EXPECT_TRUE(got.form->tools.at(0).strict);
  EXPECT_THAT(orders.cancels, testing::ElementsAre(4));
}

TEST(Messages, TellAnEmptyValueFromNone) {
  const auto report =
      decode<Report>(encode(Report{.events = {{.prompt = std::vector<ScoredToken>()},
                                              {.completion = Completion{.embedding = {-0.0F}}}}}));
  ASSERT_EQ(report.events.size(), 2U);
  EXPECT_TRUE(report.events[0].prompt);
  EXPECT_FALSE(report.events[1].prompt);
  EXPECT_TRUE(std::signbit(report.events[1].completion->embedding.at(0)));
}

}  // namespace
}  // namespace shardlm::remote
