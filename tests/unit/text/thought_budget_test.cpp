#include "text/reply/thought_budget.h"

#include <gtest/gtest.h>

#include "small_tokenizers.h"

namespace shardlm {
namespace {

// What a model that wants to write `wanted`, a byte to a token, writes under the form's budget.
std::string under_budget(const ReplyForm& form, std::string_view wanted) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  ThoughtBudget budget(tokenizer, form);
  std::string text;
  while (budget.next() || !wanted.empty()) {
    const std::optional<int32_t> dictated = budget.next();
    const int32_t id = dictated ? *dictated : static_cast<unsigned char>(wanted.front());
    if (!dictated) wanted.remove_prefix(1);
    budget.accept(id);
    text += tokenizer.token_bytes(id, /*starts_text=*/false);
  }
  return text;
}

TEST(ThoughtBudget, CountsOnlyTheThought) {
  const ReplyForm form{.reasoning = Reasoning::possible, .thought_budget = 2};
  EXPECT_EQ(under_budget(form, "<think>abcd"), "<think>ab\n</think>cd");
  EXPECT_EQ(under_budget(form, "No <think>abcd"), "No <think>abcd");
}

TEST(ThoughtBudget, LetsACharacterAMarkerOrACallEnd) {
  const ReplyForm form{
      .reasoning = Reasoning::open, .tools = {{"wait", "{}"}}, .thought_budget = 2};
  EXPECT_EQ(under_budget(form, "a€b"), "a€\n</think>b");
  EXPECT_EQ(under_budget(form, "a</think>b"), "a</think>b");
  const std::string call = R"(a<tool_call>{"name": "wait", "arguments": {}}</tool_call>)";
  EXPECT_EQ(under_budget(form, call + "bc"), call + "b\n</think>c");
}

TEST(ThoughtBudget, LeavesHarmonyOneChoiceBetweenACallAndAnAnswer) {
  const ReplyForm form{
      .tools = {{"wait", "{}"}}, .call_syntax = CallSyntax::harmony, .thought_budget = 1};
  const std::string thought(harmony_thought_header);
  const std::string next = "<|end|><|start|>assistant";
  EXPECT_EQ(under_budget(form, thought + "a" + thought + "b"),
            thought + "a" + next + thought + next + "<|channel|>final<|message|>b");
}

}  // namespace
}  // namespace shardlm
