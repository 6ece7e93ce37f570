#include "text/chat/chat_format.h"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <string>

#include "draws.h"
#include "formats/json/json_file.h"
#include "parsed_reply.h"
#include "support/input_error.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

// `turn` is the Jinja that follows the content of the message `m`.
ChatFormat format_with(std::string_view turn = "", std::string_view start = "",
                       std::string_view end = "") {
  const TempDir folder;
  folder.write("chat_template.jinja",
               fmt::format("{}{{% for m in messages %}}{{{{ m.role }}}}:{{{{ m.content }}}}{}|"
                           "{{% endfor %}}{}",
                           start, turn, end));
  return ChatFormat(ChatTemplate(folder.path()));
}

ChatFormat format_with_calls(std::string_view call) {
  return format_with(
      fmt::format("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{}{{% endfor %}}", call),
      "{% if tools %}{{ tools | tojson }}{% endif %}",
      "{% if add_generation_prompt %}assistant:{% endif %}");
}

constexpr std::string_view json_call =
    R"(<tool_call>{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}</tool_call>)";
constexpr std::string_view xml_call =
    "<tool_call><function={{ f.name }}>{% for name, value in f.arguments | items %}"
    "<parameter={{ name }}>{{ value }}</parameter>{% endfor %}</function></tool_call>";
constexpr std::string_view bare_call =
    R"({"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}})";
constexpr std::string_view listed_call = R"([TOOL_CALLS][{{ f | tojson }}]#{{ c.id }})";
constexpr std::string_view named_call = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}";

constexpr std::string_view system_first =
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}";
constexpr std::string_view strict_turns =
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('order') }}"
    "{% endif %}";

ChatPrompt prompt_of(const ChatFormat& format, Json body) {
  for (const char* key : {"messages", "tools", "tool_choice", "chat_template_kwargs"}) {
    body.emplace(key, nullptr);
  }
  ChatInputs inputs{&body["messages"], &body["tools"], &body["tool_choice"],
                    &body["chat_template_kwargs"]};
  if (body.contains("reasoning_effort")) inputs.reasoning_effort = body["reasoning_effort"];
  return format.prompt(inputs);
}

// `fields` are added to a request with one question and the tools f and g, or replace those.
ChatPrompt ask(const ChatFormat& format, std::string_view fields) {
  return prompt_of(format, parse_json(fmt::format(R"({{
    "messages": [{{"role": "user", "content": "q"}}],
    "tools": [{{"type": "function", "function": {{"name": "f"}}}},
              {{"type": "function", "function": {{"name": "g", "strict": true}}}}], {}}})",
                                                  fields),
                                      "the test's request"));
}

std::string text_of(const ChatFormat& format, std::string_view messages) {
  return ask(format, fmt::format(R"("tools": null, "messages": {})", messages)).text;
}

TEST(ChatFormat, GivesTheTemplateKnownRolesAndStrings) {
  EXPECT_EQ(text_of(format_with("{{ m.reasoning_content }}{{ m.name }}"), R"([
      {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
      {"role": "user", "content": "c", "name": null, "tool_calls": null},
      {"role": "assistant", "content": null, "reasoning": "d", "tool_calls": []}])"),
            "system:a\nb|user:c|assistant:d|");
}

TEST(ChatFormat, GivesTheTemplateAnEarlierCallsArgumentsAsAnObject) {
  const ChatFormat format = format_with_calls(json_call);
  for (const auto& [given, written] : {std::pair{R"("{\"a\":[1]}")", R"({"a": [1]})"},
                                       {R"({"a":[1]})", R"({"a": [1]})"},
                                       {R"("")", "{}"},
                                       {"null", "{}"},
                                       {R"("{\"cut")", R"({"arguments": "{\"cut"})"}}) {
    const std::string messages = fmt::format(
        R"([{{"role": "assistant", "tool_calls": [{{"function": {{"name": "f", "arguments": {}}}}}]}}])",
        given);
    EXPECT_THAT(text_of(format, messages), HasSubstr(fmt::format("{}}}</tool_call>", written)));
  }
}

TEST(ChatFormat, MovesASystemMessageOnlyIfTheTemplateCannotTakeItThere) {
  constexpr std::string_view messages = R"([
      {"role": "system", "content": "a"}, {"role": "developer", "content": "b"},
      {"role": "user", "content": "c"}, {"role": "assistant", "content": "d"},
      {"role": "system", "content": "e"}, {"role": "user", "content": "f"}])";
  EXPECT_EQ(text_of(format_with(), messages),
            "system:a|system:b|user:c|assistant:d|system:e|user:f|");
  EXPECT_EQ(text_of(format_with(system_first), messages),
            "system:a\n\nb|user:c|assistant:d|user:e\n\nf|");
  EXPECT_EQ(text_of(format_with(strict_turns), messages),
            "user:a\n\nb\n\nc|assistant:d|user:e\n\nf|");
}

TEST(ChatFormat, JoinsAQuestionToAResultOnlyIfTheTemplateRefusesItThere) {
  constexpr std::string_view messages = R"([{"role": "user", "content": "a"},
      {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
      {"role": "tool", "content": "b"}, {"role": "user", "content": "c"}])";
  const auto format = [](std::string_view check) {
    return format_with(fmt::format("{}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{}"
                                   "{{% endfor %}}",
                                   check, named_call),
                       "{{ tools | tojson }}");
  };
  EXPECT_THAT(text_of(format(""), messages), EndsWith("|tool:b|user:c|"));
  EXPECT_THAT(text_of(format("{% if m.role == 'user' and not loop.first and "
                             "loop.previtem.role == 'tool' %}{{ raise_exception('order') }}"
                             "{% endif %}"),
                      messages),
              EndsWith("|tool:b\n\nc|"));
}

// Users and the assistant take turns, with rules, calls and results in between. Each text is the
// next number.
Json draw_conversation(int& count) {
  Json messages = Json::array();
  const auto add = [&](const char* role) {
    messages.push_back({{"role", role}, {"content", fmt::format("({})", count++)}});
  };
  const auto add_rules = [&] {
    for (size_t rules = draw(3); rules > 0; --rules)
      add(draw(2) == 0 ? "system" : "developer");
  };
  for (size_t turns = 1 + draw(3); turns > 0; --turns) {
    add_rules();
    add("user");
    add_rules();
    for (size_t steps = draw(3); steps > 0; --steps) {
      add("assistant");
      messages.back()["tool_calls"] = Json::parse(R"([{"function": {"name": "f"}}])");
      for (size_t results = 1 + draw(2); results > 0; --results)
        add("tool");
      add_rules();
    }
    add("assistant");
  }
  return messages;
}

TEST(ChatFormat, EveryTextOfAConversationReachesAnyTemplateInOrder) {
  const std::array formats{format_with(), format_with(system_first), format_with(strict_turns),
                           format_with_calls(xml_call)};
  EXPECT_TRUE(rc::check([&] {
    int count = 0;
    const Json messages = draw_conversation(count);
    const std::string text = text_of(formats.at(draw(formats.size())), messages.dump());
    size_t place = 0;
    for (int number = 0; number < count; ++number) {
      place = text.find(fmt::format("({})", number), place);
      RC_ASSERT(place != std::string::npos);
    }
  }));
}

TEST(ChatFormat, FindsHowTheTemplateWritesCalls) {
  const std::array calls{json_call, xml_call, bare_call, listed_call, named_call};
  for (size_t index = 0; index < calls.size(); ++index) {
    const ChatPrompt prompt = ask(format_with_calls(calls.at(index)), R"("tool_choice": "auto")");
    EXPECT_EQ(prompt.reply.call_syntax, call_syntaxes.at(index));
    EXPECT_EQ(prompt.reply.parallel_calls, calls.at(index) != bare_call);
    EXPECT_THAT(prompt.text, Not(HasSubstr("You can call")));
  }
}

constexpr std::string_view called_messages = R"("messages": [
    {"role": "user", "content": "q"},
    {"role": "assistant", "tool_calls": [{"id": "call_of_any_length",
                                          "function": {"name": "f", "arguments": "{\"a\": 1}"}}]},
    {"role": "tool", "tool_call_id": "call_of_any_length", "content": "r"}])";

TEST(ChatFormat, SpellsToolsOutForATemplateThatHasNoneOrAnUnknownForm) {
  for (const ChatFormat& format : {format_with(), format_with_calls("call {{ f.name }}")}) {
    const ChatPrompt prompt = ask(format, called_messages);
    EXPECT_THAT(prompt.text, testing::StartsWith("system:You can call these tools:\n"
                                                 R"({"name":"f"})"));
    EXPECT_THAT(prompt.text, HasSubstr("|user:<tool_response>\nr\n</tool_response>|"));
    EXPECT_THAT(parse_reply(prompt.reply, prompt.text).calls,
                testing::ElementsAre(testing::Pair("f", R"({"a":1})")));
  }
}

TEST(ChatFormat, ShortensTheIdsOfListedCalls) {
  EXPECT_THAT(ask(format_with_calls(listed_call), called_messages).text, HasSubstr("#000000000|"));
}

TEST(ChatFormat, ToolChoiceDecidesWhatMayBeCalled) {
  const ChatFormat format = format_with_calls(json_call);
  const ChatPrompt none = ask(format, R"("tool_choice": "none")");
  EXPECT_EQ(none.text, "user:q|assistant:");
  EXPECT_TRUE(none.reply.tools.empty());

  const ChatPrompt required = ask(format, R"("tool_choice": "required")");
  EXPECT_EQ(required.reply.tools.size(), 2);
  EXPECT_TRUE(required.reply.call_required && required.reply.parallel_calls);

  const ChatPrompt named =
      ask(format, R"("tool_choice": {"type": "function", "function": {"name": "g"}})");
  EXPECT_EQ(named.text, required.text);
  EXPECT_THAT(named.reply.tools, testing::ElementsAre(testing::FieldsAre("g", testing::_, true)));
  EXPECT_TRUE(named.reply.call_required && !named.reply.parallel_calls);
}

TEST(ChatFormat, TellsFromThePromptsEndWhetherTheReplyStartsWithReasoning) {
  const ChatFormat format =
      format_with("", "",
                  "{{ reasoning_effort }}{% if enable_thinking is defined %}<think>\n"
                  "{% if not enable_thinking %}\n</think>\n\n{% endif %}{% endif %}");
  const ChatPrompt high = ask(format, R"("reasoning_effort": "high")");
  EXPECT_THAT(high.text, EndsWith("high<think>\n"));
  EXPECT_EQ(high.reply.reasoning, Reasoning::open);
  EXPECT_EQ(ask(format, R"("reasoning_effort": "none")").reply.reasoning, Reasoning::none);
  EXPECT_EQ(ask(format, R"("chat_template_kwargs": {})").reply.reasoning, Reasoning::possible);
  EXPECT_EQ(ask(format,
                R"("reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": false})")
                .reply.reasoning,
            Reasoning::none);
  EXPECT_EQ(ask(format_with(), R"("reasoning_effort": "high")").reply.reasoning, Reasoning::none);
}

TEST(ChatFormat, NamesTheFieldThatIsWrong) {
  std::string many_keys = R"("role": "user")";
  for (int index = 0; index < 64; ++index)
    many_keys += fmt::format(R"(, "key{}": 0)", index);
  const std::string tool = R"({"type": "function", "function": {"name": "f"}})";
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"("messages": {})", "messages must be a list"},
      {R"("messages": [{"content": "a"}])", "messages[0] must be an object with"},
      {R"("messages": [{"role": "robot"}])", "messages[0].role"},
      {R"("messages": [{"role": "user", "content": 1}])", "messages[0].content"},
      {R"("messages": [{"role": "assistant", "tool_calls": [1]}])", "messages[0].tool_calls[0]"},
      {R"("messages": [{"role": "assistant", "function_call": {}}])", "function_call"},
      {R"("messages": [{)" + many_keys + "}]", "messages[0] has more than 64"},
      {R"("tools": [{"type": "web_search"}])", "tools[0]"},
      {R"("tools": [)" + tool + "," + tool + "]", "two functions named f"},
      {R"("tools": [], "tool_choice": "required")", "no tools"},
      {R"("tool_choice": "any")", "tool_choice must be"},
      {R"("reasoning_effort": "some")", "reasoning_effort must be"},
      {R"("chat_template_kwargs": {"messages": []})", "cannot set messages"},
      {R"("chat_template_kwargs": {)" + many_keys + "}", "at most 64 keys"}};
  const ChatFormat format = format_with();
  for (const auto& [fields, words] : cases) {
    EXPECT_THAT([&] { ask(format, fields); }, refuses_with(words)) << fields;
  }
}

// Any exception but an InputError fails the test.
bool is_taken(const ChatFormat& format, const Json& body) {
  try {
    return !prompt_of(format, body).text.empty();
  } catch (const InputError&) {
    return false;
  }
}

TEST(ChatFormat, AnyValueAnywhereIsTakenOrRefused) {
  const Json body = Json::parse(fmt::format(R"({{{}, "chat_template_kwargs": {{"a": 1}},
      "tools": [{{"type": "function", "function": {{"name": "f", "strict": true,
                                                   "parameters": {{"properties": {{"a": 1}}}}}}}}],
      "tool_choice": {{"type": "function", "function": {{"name": "f"}}}}}})",
                                            called_messages));
  const Json values = Json::parse(R"([null, true, 1, "", "system", [], [null], [{}], {}])");
  const Json leaves = body.flatten();
  for (const ChatFormat& format : {format_with(strict_turns), format_with_calls(listed_call)}) {
    EXPECT_TRUE(is_taken(format, body));
    int refused = 0;
    for (const auto& leaf : leaves.items()) {
      for (Json::json_pointer place(leaf.key()); !place.empty(); place.pop_back()) {
        for (const Json& value : values) {
          Json changed = body;
          changed[place] = value;
          refused += is_taken(format, changed) ? 0 : 1;
        }
      }
    }
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace shardlm
