#include "text/grammar/grammar.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <vector>

#include "formats/json/json_file.h"
#include "parsed_reply.h"
#include "small_tokenizers.h"
#include "support/input_error.h"
#include "text/reply/reply_text.h"

namespace shardlm {
namespace {

// The tokenizer's special token is <think>. The model has two more ids, and ends with the last.
constexpr int32_t think_id = bos_id;
constexpr int32_t unused_id = 261;
constexpr int32_t eos_id = 262;

const Tokenizer& tokenizer() {
  static const Tokenizer loaded = [] {
    std::string json = byte_level_json();
    for (size_t place = 0; (place = json.find("<s>")) != std::string::npos;) {
      json.replace(place, 3, think_begin);
    }
    return load_tokenizer(json);
  }();
  return loaded;
}

std::optional<GrammarMatcher> compile(const ReplyForm& form) {
  static const GrammarCompiler compiler(tokenizer(), eos_id + 1, std::array{eos_id});
  return compiler.compile(form);
}

std::vector<int32_t> allowed_ids(GrammarMatcher& matcher) {
  const std::span<const uint32_t> mask = matcher.allowed_tokens();
  std::vector<int32_t> ids;
  for (uint32_t id = 0; id < 32 * mask.size(); ++id) {
    if ((mask[id / 32] >> (id % 32) & 1U) != 0) ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

bool allows(GrammarMatcher& matcher, int32_t id) {
  return std::ranges::binary_search(allowed_ids(matcher), id);
}

// Returns whether every byte was allowed.
bool feed(GrammarMatcher& matcher, std::string_view text) {
  for (const unsigned char byte : text) {
    if (!allows(matcher, byte)) return false;
    matcher.accept(byte);
  }
  return true;
}

bool matches(GrammarMatcher matcher, std::string_view text) {
  return feed(matcher, text) && allows(matcher, eos_id);
}

bool matches(const ReplyForm& form, std::string_view text) {
  return matches(compile(form).value(), text);
}

constexpr std::string_view note_schema = R"({
  "type": "object", "required": ["text", "colour"], "additionalProperties": false,
  "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
  "properties": {"text": {"type": "string"}, "colour": {"enum": ["red", "é\"", null]},
                 "digits": {"type": "array", "items": {"$ref": "#/$defs/digit"}, "maxItems": 2}}})";

void expect_note(const std::string& text) {
  Json note = parse_json(text, "the note");
  EXPECT_TRUE(note.at("text").is_string());
  EXPECT_THAT(note.at("colour").dump(), testing::AnyOf(R"("red")", R"("é\"")", "null"));
  EXPECT_THAT(note["digits"].dump(), testing::MatchesRegex(R"(null|\[([0-9](,[0-9])?)?\])"));
  EXPECT_EQ(note.size(), 3);
}

ReplyForm json_form(std::string_view schema) {
  return {.content_schema = std::string(schema)};
}

ReplyForm call_form(CallSyntax syntax) {
  return {.tools = {{"note", std::string(note_schema)}, {"wait", R"({"properties": {}})"}},
          .call_syntax = syntax,
          .call_required = true};
}

// The reply of a model that says anything that it may, but now and then tries to wind up.
std::string babble(GrammarMatcher matcher, std::mt19937& random) {
  const std::array<std::string_view, 6> endings{
      "\"", "}", "]", "</think>", "\n</parameter>\n<parameter=", "\n</parameter>\n</function>"};
  ReplyText reply(tokenizer(), {}, {}, Markers::shown);
  std::string text;
  while (!matcher.complete() && text.size() < 100'000) {
    const std::string_view ending = endings.at(random() % endings.size());
    if (random() % 2 == 0 && allows(matcher, ending.front())) {
      if (GrammarMatcher tried = matcher; feed(tried, ending)) {
        matcher = std::move(tried);
        text += ending;
        continue;
      }
    }
    const std::vector<int32_t> ids = allowed_ids(matcher);
    const int32_t id = ids.at(random() % std::max<size_t>(ids.size(), 1));
    EXPECT_NE(id, unused_id);
    matcher.accept(id);
    text += reply.push(id);
  }
  EXPECT_THAT(allowed_ids(matcher), testing::ElementsAre(eos_id));
  return text + reply.finish();
}

TEST(Grammar, AnyReplyThatItAllowsFitsTheSchema) {
  std::mt19937 random(1);
  for (const Reasoning reasoning : {Reasoning::none, Reasoning::possible, Reasoning::open}) {
    ReplyForm form = json_form(note_schema);
    form.reasoning = reasoning;
    const GrammarMatcher start = compile(form).value();
    for (int round = 0; round < 20; ++round) {
      const std::string text = babble(start, random);
      SCOPED_TRACE(text);
      expect_note(parse_reply(form, text).content);
    }
  }
}

void expect_only_calls(const ReplyForm& form, const std::string& text) {
  SCOPED_TRACE(text);
  const ParsedReply reply = parse_reply(form, text);
  EXPECT_EQ(reply.content, "");
  EXPECT_FALSE(reply.calls.empty());
  for (const auto& [name, arguments] : reply.calls) {
    if (name == "note") {
      expect_note(arguments);
    } else {
      EXPECT_EQ(parse_json(arguments, name).dump(), "{}");
    }
  }
}

TEST(Grammar, AnyReplyThatItAllowsForARequiredCallIsParsedAsValidCalls) {
  std::mt19937 random(2);
  for (const CallSyntax syntax : call_syntaxes) {
    for (const Reasoning reasoning : {Reasoning::none, Reasoning::possible, Reasoning::open}) {
      ReplyForm form = call_form(syntax);
      form.reasoning = reasoning;
      const GrammarMatcher start = compile(form).value();
      for (int round = 0; round < 6; ++round)
        expect_only_calls(form, babble(start, random));
    }
  }
}

TEST(Grammar, AllowsCallsAsTheTemplatesWriteThemAndASecondOnlyIfParallel) {
  const std::string json = R"({"name": "note", "arguments": {"text": "a", "colour": "red"}})";
  const std::string tagged = "<tool_call>\n" + json + "\n</tool_call>";
  const std::string xml =
      "<tool_call>\n<function=note>\n<parameter=text>\na < b\n</parameter>\n<parameter=colour>\n"
      "red\n</parameter>\n<parameter=digits>\n[1, 2]\n</parameter>\n</function>\n</tool_call>";
  const std::vector<std::tuple<CallSyntax, std::string, std::string>> cases{
      {CallSyntax::tagged_json, tagged, tagged + "\n" + tagged},
      {CallSyntax::tagged_xml, xml, xml + "\n" + xml},
      {CallSyntax::json_list, "[TOOL_CALLS] [" + json + "]",
       "[TOOL_CALLS][" + json + ", " + json + "]"}};
  for (const auto& [syntax, one, two] : cases) {
    ReplyForm form = call_form(syntax);
    form.reasoning = Reasoning::possible;
    EXPECT_TRUE(matches(form, two)) << two;
    EXPECT_TRUE(matches(form, "<think>\nHm.\n</think>\n\n" + one)) << one;
    EXPECT_FALSE(matches(form, "Sure. " + one)) << one;
    form.parallel_calls = false;
    EXPECT_TRUE(matches(form, one)) << one;
    EXPECT_FALSE(matches(form, two)) << two;
  }
}

ReplyForm free_form(CallSyntax syntax, std::string_view parameters = note_schema) {
  return {.reasoning = Reasoning::possible,
          .tools = {{"note", std::string(parameters)}, {"wait", R"({"properties": {}})"}},
          .call_syntax = syntax};
}

TEST(Grammar, LeavesTextFreeAndHoldsACallOnceItHasBegun) {
  const std::vector<std::pair<CallSyntax, std::string>> calls{
      {CallSyntax::tagged_json,
       "<tool_call>\n{\"name\": \"note\", \"arguments\": @}\n</tool_call>"},
      {CallSyntax::tagged_json, R"(<tool_call>{"arguments":@,"name":"note"}</tool_call>)"},
      {CallSyntax::tagged_xml, R"(<tool_call>{"type":"function","name":"note","parameters":@})"},
      {CallSyntax::json_list,
       R"([TOOL_CALLS] [{"name": "wait"}, {"name": "note", "arguments": @, "id": "a"}])"},
      {CallSyntax::named_json, "[TOOL_CALLS]wait[ARGS]{}[TOOL_CALLS]note[CALL_ID]a1[ARGS]@"},
      {CallSyntax::bare_json, R"({"name": "note", "parameters": @})"}};
  for (const auto& [syntax, call] : calls) {
    const ReplyForm form = free_form(syntax);
    const GrammarMatcher matcher = compile(form).value();
    const auto with = [&](std::string_view arguments) {
      return std::string(call).replace(call.find('@'), 1, arguments);
    };
    for (const char* text :
         {"", "Write <tool_call> or [TOOL_CALLS].", R"({"name": "note", "age": 7})",
          R"(<tool_call>{"name": "other", "arguments": 1})", "<think>Cut"}) {
      EXPECT_TRUE(matches(matcher, text)) << text;
    }
    std::vector<std::string> starts{"", "<think>a</think>\n\n"};
    if (syntax != CallSyntax::bare_json)
      starts.insert(starts.end(), {"Let me <see>.\n", "<think>So.\n"});
    for (const std::string& start : starts) {
      const std::string good = start + with("{\"colour\": null, \"text\": \"a\nb\"}");
      EXPECT_TRUE(matches(matcher, good)) << good;
      expect_note(parse_reply(form, good).calls.back().second);
      for (const char* bad : {R"({"text": 1, "colour": null})", R"({"text": "a"})",
                              R"({"text": "a", "colour": null, "text": "b"})",
                              R"({"text": "a", "colour": null, "made_up": 1})"}) {
        EXPECT_FALSE(matches(matcher, start + with(bad))) << start << with(bad);
      }
    }
  }
  EXPECT_TRUE(matches(free_form(CallSyntax::tagged_json),
                      "<tool_call>{\"name\": \"wait\"}</tool_call>\nDone."));
  EXPECT_FALSE(matches(free_form(CallSyntax::tagged_json), R"(<tool_call>{"name": "note"})"));
}

TEST(Grammar, InFreeTextASpecialTokenOrAnIgnoredEosChangesNothing) {
  GrammarMatcher matcher = compile(free_form(CallSyntax::tagged_json)).value();
  for (const int32_t id : {unused_id, eos_id}) {
    ASSERT_TRUE(allows(matcher, id));
    matcher.accept(id);
  }
  ASSERT_TRUE(feed(matcher, R"(<tool_call>{"name": "note")"));
  EXPECT_FALSE(allows(matcher, unused_id) || allows(matcher, eos_id));
}

TEST(Grammar, HoldsAnXmlCallToItsParametersInAnyOrder) {
  const ReplyForm form = free_form(CallSyntax::tagged_xml, R"({"required": ["text", "count"],
    "properties": {"text": {"type": "string"}, "count": {"type": "integer", "minimum": 1},
                   "sure": {"type": "boolean"}, "day": {"type": ["string", "null"], "format": "date"},
                   "code": {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}}})");
  using Parameters = std::vector<std::pair<const char*, const char*>>;
  const auto call = [](const Parameters& parameters) {
    std::string text = "<tool_call>\n<function=note>\n";
    for (const auto& [name, value] : parameters)
      text += fmt::format("<parameter={}>\n{}\n</parameter>\n", name, value);
    return text + "</function>\n</tool_call>";
  };
  const std::vector<std::pair<Parameters, bool>> cases{
      {{{"text", "end with </parameter> here"}, {"count", "3"}}, true},
      {{{"sure", "True"}, {"count", "3"}, {"day", "None"}, {"code", "ab"}, {"text", "<a>"}}, true},
      {{{"count", "3"}, {"text", ""}, {"day", "2028-02-29"}, {"sure", "false"}}, true},
      {{{"text", "a"}}, false},
      {{{"text", "a"}, {"count", "three"}}, false},
      {{{"text", "a"}, {"count", "0"}}, false},
      {{{"text", "a"}, {"count", "3"}, {"text", "b"}}, false},
      {{{"text", "a"}, {"count", "3"}, {"day", "2027-02-29"}}, false},
      {{{"text", "a"}, {"count", "3"}, {"code", "abcd"}}, false}};
  for (const auto& [parameters, fits] : cases)
    EXPECT_EQ(matches(form, call(parameters)), fits) << call(parameters);
}

struct SchemaCase {
  const char* schema;
  const char* fitting;
  const char* unfitting;
};

// As a reply's content, and as a parameter of a strict tool.
TEST(Grammar, EnforcesTheSchemasThatZodAndPydanticWrite) {
  const std::vector<SchemaCase> cases{
      {R"({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "string"}})",
       R"({"a": "b"})", R"({"a": 1})"},
      {R"({"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": true})",
       R"({"a": 1})", R"({"b": 1})"},
      {R"({"type": "object", "propertyNames": {"type": "string", "pattern": "^x"}})",
       R"({"xy": 1})", R"({"y": 1})"},
      {R"({"type": "object", "propertyNames": {"enum": ["a"]}, "minProperties": 1})", R"({"a": 1})",
       "{}"},
      {R"({"type": "object", "propertyNames": {"maxLength": 1}, "maxProperties": 1})",
       R"({"a": 1})", R"({"a": 1, "b": 2})"},
      {R"({"type": "object", "propertyNames": {"type": "integer", "enum": [1, 2]}})", R"({"2": 1})",
       R"({"3": 1})"},
      {R"({"type": "object", "propertyNames": {"maxLength": 2},
           "patternProperties": {"^a+$": {"type": "integer"}}})",
       R"({"aa": 1})", R"({"aaa": 1})"},
      {R"({"type": "string", "allOf": [{"pattern": "^(?!tea)[a-z]+$"}, {"pattern": "e$"}]})",
       R"("coffee")", R"("tease")"},
      {R"({"type": "string", "allOf": [{"pattern": "^(?!tea)[a-z]+$"}, {"pattern": "e$"}]})",
       R"("e")", R"("milk")"},
      {R"({"type": "string", "maxLength": 0})", R"("")", R"("a")"},
      {R"({"type": "string", "minLength": 1, "maxLength": 2})", R"("é\n")", R"("abc")"},
      {R"({"type": "string", "format": "path", "minLength": 1})", R"("a")", R"("")"},
      {R"({"anyOf": [{"not": {}}, {"type": "null"}]})", "null", "1"},
      {R"({"type": "array", "items": {"type": "integer"}, "uniqueItems": true})", "[1, 2]",
       "[1.5]"},
      {R"({"type": "string", "pattern": "^(?!tea)[a-z]+$"})", R"("te")", R"("teas")"},
      {R"x({"anyOf": [{"type": "number"}, {"type": "string",
           "pattern": "^(?!^[-+.]*$)[+-]?0*(?:\\d{0,2}|(?=[\\d.]{1,5}0*$)\\d{0,2}\\.\\d{0,2}0*$)"}]})x",
       R"("1.25")", R"("-.")"},
      {R"x({"type": "string", "format": "email", "pattern":
           "^(?!\\.)(?!.*\\.\\.)([A-Za-z0-9_'+\\-\\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\\-]*\\.)+[A-Za-z]{2,}$"})x",
       R"("a.b@c.de")", R"("a..b@c.de")"},
      {R"x({"type": "string", "pattern": "^P(?:(\\d+W)|(?!.*W)(?=\\d|T\\d)(\\d+D)?(T(?=\\d)(\\d+H)?)?)$"})x",
       R"("P1DT2H")", R"("P1DT")"},
      {R"({"discriminator": {"propertyName": "k"},
           "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]})",
       R"({"k": "dog"})", R"({"k": "eel"})"},
      {R"({"type": "array", "prefixItems": [{"$ref": "#/$defs/cat"}], "maxItems": 1})",
       R"([{"k": "cat"}])", R"([{"k": "dog"}])"}};
  for (const auto& [schema, fitting, unfitting] : cases) {
    SCOPED_TRACE(schema);
    const std::string whole = fmt::format(
        R"({{"type": "object", "properties": {{"v": {}}}, "$defs": {{
            "cat": {{"type": "object", "properties": {{"k": {{"const": "cat"}}}}}},
            "dog": {{"type": "object", "properties": {{"k": {{"const": "dog"}}}}}}}}}})",
        schema);
    const ReplyForm tool{.tools = {{"f", whole, true}}, .call_syntax = CallSyntax::named_json};
    for (const char* value : {fitting, unfitting}) {
      const std::string json = fmt::format(R"({{"v": {}}})", value);
      EXPECT_EQ(matches(json_form(whole), json), value == fitting) << value;
      EXPECT_EQ(matches(tool, "[TOOL_CALLS]f[ARGS]" + json), value == fitting) << value;
    }
  }
}

TEST(Grammar, HoldsAToolThatIsNotStrictToAllThatCanBeEnforced) {
  std::string many;
  for (int index = 0; index < 600; ++index)
    many += fmt::format(R"(, "p{}": {{"type": "integer"}})", index);
  const ReplyForm form = free_form(CallSyntax::named_json, R"x({"properties": {
      "a": {"type": "string", "pattern": "(.)\\1"}, "b": {"type": "string", "pattern": "^b+$"},
      "c": {"type": "colour"}, "d": {"$ref": "other.json"}, "e": {"const": 1e300})x" +
                                                               many + "}}");
  const std::string head = "[TOOL_CALLS]note[ARGS]";
  EXPECT_TRUE(matches(form, head + R"({"p599": 1, "a": "x", "b": "bb", "c": 1, "d": 2, "e": 3})"));
  for (const char* bad : {R"({"a": 1})", R"({"b": "x"})", R"({"p599": "x"})"})
    EXPECT_FALSE(matches(form, head + bad)) << bad;
}

TEST(Grammar, BoundsWhiteSpace) {
  const ReplyForm form = json_form(any_object_schema);
  EXPECT_TRUE(matches(form, "{\n  \"a\": [\n    1\n  ]\n}"));
  EXPECT_FALSE(matches(form, "{\n\n}"));
  EXPECT_FALSE(matches(form, "{  }"));
  EXPECT_FALSE(matches(form, "\n{}"));
}

TEST(Grammar, TakesASpecialTokenThatIsAMarkerAsItsText) {
  ReplyForm form = json_form(any_object_schema);
  GrammarMatcher plain = compile(form).value();
  EXPECT_FALSE(allows(plain, think_id));
  form.reasoning = Reasoning::possible;
  GrammarMatcher thinking = compile(form).value();
  ASSERT_TRUE(allows(thinking, think_id));
  thinking.accept(think_id);
  EXPECT_TRUE(feed(thinking, "a</think>{}"));
  EXPECT_TRUE(thinking.complete());
}

TEST(Grammar, ACopyGoesOnByItself) {
  GrammarMatcher first = compile(json_form(R"({"enum": [1, 12]})")).value();
  ASSERT_TRUE(feed(first, "1"));
  GrammarMatcher second = first;
  ASSERT_TRUE(feed(first, "2"));
  EXPECT_TRUE(first.complete());
  EXPECT_FALSE(second.complete());
  EXPECT_THAT(allowed_ids(second), testing::IsSupersetOf({int32_t{'2'}, eos_id}));
}

auto compiling(const ReplyForm& form) {
  return [form] { compile(form); };
}

TEST(Grammar, NamesWhatItCannotEnforce) {
  EXPECT_THAT(compiling(json_form(R"({"type": "colour"})")),
              refuses_with("enforced: Invalid type: colour"));
  EXPECT_THAT(compiling(json_form(R"({"$ref": "#/$defs/lost"})")), refuses_with("$defs"));
  EXPECT_THAT(compiling(json_form(R"({"enum": []})")), refuses_with("cannot be enforced"));
  EXPECT_THAT(compiling(json_form(R"({"oneOf": [{}, {}]})")), refuses_with("use anyOf"));
  EXPECT_THAT(compiling(json_form(R"({"pattern": "("})")), refuses_with("enforced: a pattern"));
  // This fault shows only on the way.
  EXPECT_THAT([] { matches(json_form(R"({"$ref": "#"})"), " 1"); }, refuses_with("no text fits"));

  ReplyForm form = call_form(CallSyntax::tagged_json);
  form.tools = {{"f", R"({"properties": {"a": {"type": "array", "uniqueItems": true, "minItems": 2},
                                         "b": {"type": "string", "pattern": "^b+$"}}})"}};
  EXPECT_TRUE(compile(form).has_value());
  form.tools.front().strict = true;
  EXPECT_THAT(compiling(form), refuses_with("uniqueItems"));
  form.tools = {{"f", R"({"properties": {"b": {"type": "string", "format": "ipv6"}}})", true}};
  form.call_syntax = CallSyntax::tagged_xml;
  EXPECT_THAT(compiling(form), refuses_with("f's parameter b cannot be enforced"));
}

TEST(Grammar, TakesTheBoundsOfAnyIntegerTypeAndRefusesConstantsThatItWouldRound) {
  for (const char* type : {"integer", "number"}) {
    for (const char* bounds : {R"("minimum": -9223372036854775808, "maximum": 9223372036854775807)",
                               R"("exclusiveMinimum": -1e308, "exclusiveMaximum": 1e308)",
                               R"("minimum": -1e19)", R"("maximum": 18446744073709551615)"}) {
      const ReplyForm form = json_form(fmt::format(R"({{"type": "{}", {}}})", type, bounds));
      EXPECT_TRUE(matches(form, "-1234567890123456789")) << type << bounds;
      EXPECT_TRUE(matches(form, "1234567890123456789")) << type << bounds;
    }
  }
  for (const char* schema : {R"({"enum": ["a", -9223372036854775808]})",
                             R"({"const": [9007199254740993]})", R"({"maximum": -1e19})"}) {
    EXPECT_THAT(input_error_of([&] { compile(json_form(schema)); }),
                testing::HasSubstr("is too large"));
  }
}

TEST(Grammar, RefusesASchemaThatIsTooLargeOrWouldMultiplyOut) {
  const std::string large = fmt::format(R"({{"title": "{:{}}"}})", "", max_schema_bytes);
  EXPECT_THAT(compiling(json_form(large)), refuses_with("at most 262144"));

  std::string choices = "{}";
  for (int index = 0; index < 40; ++index) {
    choices += fmt::format(R"(, {{"anyOf": [{{"required": ["a{0}"]}}, {{"required": ["b{0}"]}}]}})",
                           index);
  }
  EXPECT_THAT(compiling(json_form(R"({"allOf": [)" + choices + "]}")), refuses_with("too complex"));
}

// Each level has two copies of the one before.
std::string doubling_schema(int levels, std::string_view sign) {
  const auto level = [&](int index) {
    return fmt::format(R"({{"$ref": "#/$defs/all/anyOf/{}{}", "type": "object"}})", sign, index);
  };
  std::string all = R"({"type": "object"})";
  for (int index = 0; index < levels; ++index) {
    all += fmt::format(R"(, {{"type": "object", "properties": {{"a": {0}, "b": {0}}}}})",
                       level(index));
  }
  return fmt::format(R"({{"$defs": {{"all": {{"anyOf": [{}]}}}}, "items": {}}})", all,
                     level(levels));
}

TEST(Grammar, RefusesReferencesThatDoubleHoweverTheyAreSpelled) {
  EXPECT_TRUE(compile(json_form(doubling_schema(4, ""))).has_value());
  EXPECT_THAT(compiling(json_form(doubling_schema(14, ""))), refuses_with("too complex"));
  EXPECT_THAT(compiling(json_form(doubling_schema(14, "+"))), refuses_with("no part"));
}

TEST(Grammar, EnforcesASchemaThatRefersToItself) {
  const ReplyForm form =
      json_form(R"({"type": "array", "items": {"$ref": "#", "readOnly": true}, "title": "a"})");
  EXPECT_TRUE(matches(form, "[[], [[]]]"));
  EXPECT_FALSE(matches(form, "[[1]]"));
}

}  // namespace
}  // namespace shardlm
