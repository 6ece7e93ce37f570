#include "text/reply/reply_parser.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "draws.h"
#include "formats/json/json_file.h"
#include "parsed_reply.h"

namespace shardlm {
namespace {

using Strings = std::vector<std::string>;

constexpr std::string_view note_parameters = R"({
  "$defs": {"count": {"type": "integer"}},
  "properties": {"text": {"type": "string"}, "count": {"$ref": "#/$defs/count"},
                 "tags": {"type": "array"}, "urgent": {"type": "boolean"},
                 "due": {"anyOf": [{"type": "string"}, {"type": "null"}]},
                 "size": {"enum": ["1", 2]}}})";

ReplyForm with_tools(CallSyntax syntax = CallSyntax::tagged_json) {
  return {.tools = {{"note", std::string(note_parameters)}, {"wait", "{}"}}, .call_syntax = syntax};
}

ParsedReply only_call(const std::string& name, const std::string& arguments) {
  return {.calls = {{name, arguments}}};
}

TEST(ReplyParser, KeepsReasoningApartFromTheContent) {
  const ParsedReply expected{.reasoning = "1 < 2\n\nSo.", .content = "Yes, </think>.\n"};
  const std::string rest = "\n1 < 2\n\nSo.\n</think>\n\nYes, </think>.\n";
  EXPECT_EQ(parse_reply({.reasoning = Reasoning::possible}, "\n<think>" + rest), expected);
  EXPECT_EQ(parse_reply({.reasoning = Reasoning::open}, rest), expected);
  EXPECT_EQ(parse_reply({.reasoning = Reasoning::open}, "Cut </thi"),
            ParsedReply{.reasoning = "Cut </thi"});
}

TEST(ReplyParser, TakesOnlyTheStartOfAThinkingModelsReplyForReasoning) {
  EXPECT_EQ(parse_reply({}, "<think>a</think>"), ParsedReply{.content = "<think>a</think>"});
  EXPECT_EQ(parse_reply({.reasoning = Reasoning::possible}, "Use <think>a</think>"),
            ParsedReply{.content = "Use <think>a</think>"});
}

TEST(ReplyParser, RepeatsNothingOfAPrefillButItsCalls) {
  const auto after = [](const std::string& prefill, const std::string& text) {
    ReplyForm form = with_tools();
    form.reasoning = Reasoning::possible;
    form.prefill = prefill;
    return parse_reply(form, text);
  };
  EXPECT_EQ(after("Use \n<tool", "s>"), ParsedReply{.content = "s>"});
  EXPECT_EQ(after("Use <tool_call>{", "1}"), ParsedReply{.content = "1}"});
  EXPECT_EQ(after("<think>a </thi", "nk>\nYes"), ParsedReply{.content = "Yes"});
  EXPECT_EQ(after("<think>a </thi", "s</think>b"), (ParsedReply{.reasoning = "s", .content = "b"}));
  EXPECT_EQ(after(R"(So <tool_call>{"name": "note", "arguments": {"count")", ": 1}}</tool_call>"),
            only_call("note", R"({"count": 1})"));
}

TEST(ReplyParser, LeavesACallWithinJsonContentAsText) {
  const std::string call = R"(<tool_call>{"name": "wait", "arguments": {}}</tool_call>)";
  ReplyForm form = with_tools();
  form.content_schema = "{}";
  EXPECT_EQ(parse_reply(form, "[" + call), ParsedReply{.content = "[" + call});
}

TEST(ReplyParser, TakesACallInAThoughtOnlyIfTheReplyEndsWithIt) {
  const std::string call = "<tool_call>\n{\"name\": \"wait\", \"arguments\": {}}\n</tool_call>";
  ReplyForm form = with_tools();
  form.reasoning = Reasoning::open;
  const std::string thought = "Use <tool_call>, as in " + call + ". So:";
  EXPECT_EQ(parse_reply(form, thought + "\n" + call + "\n" + call + "\n"),
            (ParsedReply{.reasoning = thought, .calls = {{"wait", "{}"}, {"wait", "{}"}}}));
  EXPECT_EQ(parse_reply(form, call + "\n</think>\n\nNo."),
            (ParsedReply{.reasoning = call, .content = "No."}));
  for (const std::string& text : {call + " Or not.", call.substr(0, call.find('}'))}) {
    EXPECT_EQ(parse_reply(form, text), ParsedReply{.reasoning = text});
  }

  ReplyParser parser(form);
  EXPECT_TRUE(parser.push(call).empty());
  EXPECT_EQ(parser.finish(ReplyEnd::cut_off),
            (std::vector{ReplyPiece{ReplyPiece::Kind::reasoning, call}}));
  form.parallel_calls = false;
  EXPECT_EQ(parse_reply(form, call + call), only_call("wait", "{}"));
}

TEST(ReplyParser, RepairsTheStringsOfAJsonCall) {
  const std::string arguments = "{\"text\": \"a\n\tb\\d\\'\\\\\\n\"}";
  const ParsedReply expected = only_call("note", R"({"text": "a\n\tb\\d'\\\n"})");
  EXPECT_EQ(parse_reply(with_tools(), R"(<tool_call>{"name": "note", "arguments": )" + arguments),
            expected);
  EXPECT_EQ(parse_reply(with_tools(),
                        R"(<tool_call>{"arguments": )" + arguments + R"(, "name": "note"})"),
            expected);
  EXPECT_EQ(parse_reply(with_tools(CallSyntax::named_json),
                        "[TOOL_CALLS]note[CALL_ID]a1[ARGS]" + arguments),
            expected);
}

TEST(ReplyParser, TakesTheSlipsThatModelsMakeInAJsonCall) {
  for (const char* call : {R"({"arguments": {"count": 1}, "name": "note"}</tool_call>)",
                           R"({"name": "note", "arguments": "{\"count\": 1}"}</tool_call>)",
                           R"({"type": "function", "name": "note", "parameters": {"count": 1}})",
                           R"({"name": "note", "arguments": {"count": 1}</tool_call>)",
                           R"({"name": "note", "arguments": {"count": 1}}}</tool_call>)"}) {
    EXPECT_EQ(parse_reply(with_tools(), std::string(call_begin) + call),
              only_call("note", R"({"count": 1})"))
        << call;
  }
  EXPECT_EQ(parse_reply(with_tools(), R"(<tool_call>{"name": "wait"}</tool_call>)"),
            only_call("wait", "{}"));
}

TEST(ReplyParser, ReadsEitherTaggedFormWhicheverTheTemplateWrites) {
  const std::string text = R"(<tool_call>{"name": "wait", "arguments": {}}</tool_call>)"
                           "<tool_call>\n<function=note>\n</function>\n</tool_call>";
  for (const CallSyntax syntax : {CallSyntax::tagged_json, CallSyntax::tagged_xml}) {
    EXPECT_EQ(parse_reply(with_tools(syntax), text),
              (ParsedReply{.calls = {{"wait", "{}"}, {"note", "{}"}}}));
  }
}

TEST(ReplyParser, ShowsWhatIsNoCallOfAKnownToolUnchanged) {
  for (const CallSyntax syntax : call_syntaxes) {
    for (const char* text : {R"(a <tool_call>{"name": "other", "arguments": {}}</tool_call> b)",
                             "<tool_call>\n<function=other>\n</function>\n</tool_call>",
                             "Write <tool_call> first. ", R"({"name": "note", "age": 7})",
                             R"(<tool_call>{"name": "no)", "[TOOL_CALLS] none", " <tool_ca"}) {
      EXPECT_EQ(parse_reply(with_tools(syntax), text), ParsedReply{.content = text});
    }
  }
}

TEST(ReplyParser, GivesAnXmlValueTheTypeThatItsSchemaAsksFor) {
  const std::vector<std::array<std::string, 3>> cases{
      {"text", "007", R"("007")"},
      {"text", " a\n\"b\"\n", R"(" a\n\"b\"\n")"},
      {"count", "7", "7"},
      {"count", "seven", R"("seven")"},
      {"urgent", "True", "true"},
      {"tags", R"(["a", 1])", R"(["a", 1])"},
      {"due", "None", "null"},
      {"due", "2030", R"("2030")"},
      {"size", "1", R"("1")"},
      {"size", "2", "2"},
      {"unknown", "1.5", "1.5"},
      {"text", "", R"("")"},
      {"text", "a </parameter> b\n</parameter>\n<p>", R"("a </parameter> b\n</parameter>\n<p>")"},
      {"due", "</parameter>", R"("</parameter>")"}};
  for (const auto& [name, value, json] : cases) {
    const std::string text = fmt::format(
        "<tool_call>\n<function=note>\n<parameter={}>\n{}\n</parameter>\n</function>", name, value);
    EXPECT_EQ(parse_reply(with_tools(CallSyntax::tagged_xml), text),
              only_call("note", fmt::format(R"({{"{}": {}}})", name, json)));
  }
}

TEST(ReplyParser, StreamsArgumentsAndLeavesThoseThatAreCutShortUnfinished) {
  for (const char* text : {R"(<tool_call>{"name": "note", "arguments": {"text": "So fa)",
                           "<tool_call><function=note><parameter=text>So fa"}) {
    ReplyParser parser(with_tools());
    ParsedReply reply;
    reply.add(parser.push(text));
    EXPECT_EQ(reply, only_call("note", R"({"text": "So fa)"));
    EXPECT_TRUE(parser.finish().empty());
  }
}

TEST(ReplyParser, DropsWhatFollowsTheOnlyCallThatIsAllowed) {
  ReplyForm form = with_tools();
  form.parallel_calls = false;
  const std::string call = R"(<tool_call>{"name": "wait", "arguments": {}}</tool_call>)";
  EXPECT_EQ(parse_reply(form, call + "And " + call), only_call("wait", "{}"));
}

// Between any characters.
Strings cut_anywhere(const std::string& text) {
  const size_t rarity = 1 + draw(12);
  Strings parts(1);
  for (const unsigned char byte : text) {
    if ((byte & 0xC0U) != 0x80U && draw(rarity) == 0) parts.emplace_back();
    parts.back() += static_cast<char>(byte);
  }
  return parts;
}

std::string draw_text() {
  return draw_joined<std::string>(
      {"a", " ", "\n", "é", "🙂", "\"", "\\", "{", "}", "]", ",", "<", "</", "<tool_", "</param"},
      8);
}

// With no white space at its ends, where that would be layout.
std::string draw_sentence() {
  return "A" + draw_text() + ".";
}

Json draw_arguments() {
  Json arguments = Json::object();
  if (draw(3) > 0) arguments["text"] = draw_text() + (draw(4) == 0 ? "</tool_call>" : "");
  if (draw(2) > 0) arguments["count"] = draw(100);
  if (draw(2) > 0) arguments["tags"] = Json::array({draw_text(), Json{{"a", nullptr}}});
  return arguments;
}

// As the templates do it.
std::string write_call(CallSyntax syntax, const Json& arguments, bool first, bool last) {
  const auto object = [&](const char* key) {
    return fmt::format(R"({{"name": "note", "{}": {}}})", key, arguments.dump());
  };
  if (syntax == CallSyntax::bare_json) return object("parameters");
  if (syntax == CallSyntax::named_json) return "[TOOL_CALLS]note[ARGS]" + arguments.dump();
  const std::string marker(call_marker(syntax));
  if (is_listed(syntax)) {
    return (first ? marker + " [" : ", ") + object("arguments") + (last ? "]" : "");
  }
  if (syntax == CallSyntax::python) {
    std::string keywords;
    for (const auto& [name, value] : arguments.items()) {
      keywords += fmt::format("{}{}={}", keywords.empty() ? "" : ", ", name, value.dump());
    }
    return fmt::format("{}note({}){}", first ? marker : "\n", keywords,
                       last ? python_calls_end : "");
  }
  std::string body = object("arguments");
  if (syntax == CallSyntax::tagged_xml) {
    body = "<function=note>\n";
    for (const auto& [name, value] : arguments.items()) {
      body += fmt::format("<parameter={}>\n{}\n</parameter>\n", name,
                          value.is_string() ? value.get<std::string>() : value.dump());
    }
    body += "</function>";
  }
  return "\n<tool_call>\n" + body + "\n</tool_call>";
}

void check_round_trip() {
  ReplyForm form = with_tools(call_syntaxes.at(draw(call_syntaxes.size())));
  form.reasoning = Reasoning::possible;
  const bool is_bare = form.call_syntax == CallSyntax::bare_json;
  const std::string reasoning = draw(2) == 0 ? "" : draw_sentence();
  const std::string content = is_bare || draw(2) == 0 ? "" : draw_sentence();
  std::string text = reasoning.empty() ? "" : "<think>\n" + reasoning + "\n</think>\n\n";
  text += content;
  std::vector<Json> calls(is_bare ? 1 : draw(4));
  for (Json& call : calls) {
    call = draw_arguments();
    text += write_call(form.call_syntax, call, &call == &calls.front(), &call == &calls.back());
  }
  RC_LOG(text);

  const ParsedReply reply = parse_parts(form, cut_anywhere(text));
  RC_ASSERT(reply.reasoning == reasoning);
  RC_ASSERT(reply.content == content);
  RC_ASSERT(reply.calls.size() == calls.size());
  for (size_t index = 0; index < calls.size(); ++index) {
    RC_ASSERT(reply.calls[index].first == "note");
    RC_ASSERT(parse_json(reply.calls[index].second, "arguments").dump() == calls[index].dump());
  }
}

TEST(ReplyParser, ReadsBackWhatATemplateWritesHoweverItIsCut) {
  EXPECT_TRUE(rc::check(check_round_trip));
}

void check_any_text() {
  const size_t kind = draw(call_syntaxes.size() + 1);
  ReplyForm form =
      with_tools(kind < call_syntaxes.size() ? call_syntaxes.at(kind) : CallSyntax::gemma);
  form.reasoning = static_cast<Reasoning>(draw(3));
  form.parallel_calls = draw(2) == 0;
  Strings parts{"<tool_call><function=note>",
                "<parameter=text>",
                "<parameter=tags>",
                "</parameter>",
                "</function>",
                "[TOOL_CALLS]note[ARGS]"};
  parts.insert(parts.end(), {R"({"name": "note", "arguments": {)", R"({"name": )", R"("wait")"});
  parts.insert(parts.end(), {"{", "}", "[", "]", ",", "\"", "\\", "<", " ", "\n", "é", "🙂"});
  parts.insert(parts.end(), {"<function_calls>note(", "wait(", "text=", ")"});
  parts.insert(parts.end(), {"<|tool_call>call:note{", "call:wait{", "text:", ":", "1"});
  parts.insert(parts.end(), reply_markers.begin(), reply_markers.end());
  const std::string text = draw_joined(parts, 30);
  RC_LOG(text);

  const ParsedReply whole = parse_reply(form, text);
  RC_ASSERT(parse_parts(form, cut_anywhere(text)) == whole);
  if (form.reasoning == Reasoning::none && whole.calls.empty()) RC_ASSERT(whole.content == text);
}

TEST(ReplyParser, AnyTextGivesOneResultHoweverItIsCutAndWithoutACallLosesNothing) {
  EXPECT_TRUE(rc::check([] {
    for (int round = 0; round < 10; ++round)
      check_any_text();
  }));
}

}  // namespace
}  // namespace shardlm
