#include <gtest/gtest.h>

#include <string>

#include "small_tokenizers.h"
#include "text/reply/reply_text.h"

namespace shardlm {
namespace {

std::string cut(const ReplyForm& form, std::string_view text, const std::string& stop) {
  static const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  ReplyText reply(tokenizer, {}, {stop}, Markers::shown, form);
  std::string shown;
  for (const unsigned char byte : text) {
    if (!reply.stopped()) shown += reply.push(byte);
  }
  return shown + reply.finish();
}

TEST(ReplyStops, CountOnlyInTheContent) {
  const ReplyForm form{.reasoning = Reasoning::possible, .tools = {{"f", "{}"}}};
  const std::string thought = "<think>\nRed, or blue? Red.\n</think>\n\n";
  const std::string call =
      "\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"b.\"}}\n</tool_call>";
  EXPECT_EQ(cut(form, thought + "It is red. Yes.", "."), thought + "It is red");
  EXPECT_EQ(cut(form, thought + "One\nTwo", "\n"), thought + "One");
  EXPECT_EQ(cut(form, thought + "One\n", "\n"), thought + "One");
  const std::string reply = thought + "So" + call;
  for (const char* stop : {".", "\n", "<", "So!"}) {
    EXPECT_EQ(cut(form, reply, stop), reply) << stop;
  }
  EXPECT_EQ(cut(form, call + " Done. Bye", "."), call + " Done");
  EXPECT_EQ(cut(form, "A <tool_call>{\"name\": \"g.h\"}", "."), "A <tool_call>{\"name\": \"g");
}

TEST(ReplyStops, PassOverAThoughtThatThePromptOpensUnlessOneIsThereToEndIt) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  const std::vector<int32_t> prompt = tokenizer.encode("Well?\n<think>\n", false);
  const auto form_for = [&](const std::string& stop) {
    return presumed_form(tokenizer, prompt, {&stop, 1});
  };
  EXPECT_EQ(cut(form_for("."), "A.</think>B.", "."), "A.</think>B");
  EXPECT_EQ(cut(form_for("</think>"), "A.</think>B.", "</think>"), "A.");
}

}  // namespace
}  // namespace shardlm
