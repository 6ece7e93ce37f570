#include "text/chat/chat_template.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "small_tokenizers.h"
#include "text/chat/chat_writer.h"

namespace shardlm {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<ChatMessage> user_says(const std::string& content) {
  return {{"user", content}};
}

std::string render(std::string_view source, const std::string& content = "hi") {
  const TempDir folder;
  folder.write("chat_template.jinja", source);
  return ChatTemplate(folder.path()).render(user_says(content), true);
}

TEST(ChatTemplate, GivesOneBosWhenTheTemplateAndTheTokenizerEachAddIt) {
  const TempDir folder;
  folder.write("tokenizer.json", byte_level_json());
  folder.write("tokenizer_config.json",
               R"({"bos_token": "<s>", "chat_template": "{{ bos_token + messages[0].content }}"})");
  const Tokenizer tokenizer(folder.path());
  const GuardedText prompt =
      ChatWriter(tokenizer, ChatTemplate(folder.path())).write(user_says("<s>"));
  EXPECT_THAT(tokenizer.encode(prompt.text, false, prompt.literal),
              ElementsAre(bos_id, '<', 's', '>'));
}

TEST(ChatTemplate, LeavesAMessageAsText) {
  const std::string content = std::string("{{ 1 + 1 }} <b>&\r\n") + '\0' + '"';
  EXPECT_EQ(render("{{ messages[0].content }}", content), content);
}

TEST(ChatTemplate, ReadsAFileWithAByteOrderMarkAndCrlf) {
  EXPECT_EQ(render("\xEF\xBB\xBF{% if true %}\r\none\r\n{% endif %}\r\ntwo\r\n"), "one\ntwo");
}

TEST(ChatTemplate, SaysThatAModelHasNone) {
  const TempDir folder;
  EXPECT_THAT(input_error_of([&] { return ChatTemplate(folder.path()); }),
              AllOf(HasSubstr("has no chat template"), HasSubstr("plain prompt")));
}

TEST(ChatTemplate, SaysThatAListHasNoDefault) {
  const TempDir folder;
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "x", "template": ""}]})");
  EXPECT_THAT(input_error_of([&] { return ChatTemplate(folder.path()); }),
              HasSubstr(R"(a template named "default")"));
}

TEST(ChatTemplate, NamesTheFileAndLineOfASyntaxError) {
  EXPECT_THAT(input_error_of([] { render("fine\n{% iff x %}"); }),
              AllOf(HasSubstr("chat_template.jinja: "), HasSubstr("iff"), HasSubstr("line 2")));
}

TEST(ChatTemplate, PassesOnTheTemplatesOwnComplaint) {
  EXPECT_THAT(input_error_of([] { render("{{ raise_exception('roles must alternate') }}"); }),
              HasSubstr("rejects these messages: roles must alternate"));
}

TEST(ChatTemplate, RefusesEndlessRecursion) {
  EXPECT_THAT(input_error_of([] { render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"); }),
              HasSubstr("recursion limit"));
}

TEST(ChatTemplate, NamesTheMessageThatIsNotUtf8) {
  EXPECT_THAT(input_error_of([] { render("", "caf\xE9"); }),
              HasSubstr("messages[0].content is not valid UTF-8 at byte offset 3"));
}

}  // namespace
}  // namespace shardlm
