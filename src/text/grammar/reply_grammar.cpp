#include "text/grammar/reply_grammar.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "formats/json/json_member.h"
#include "text/grammar/gemma_terminals.h"
#include "text/grammar/grammar.h"
#include "text/grammar/harmony_rules.h"
#include "text/grammar/schema.h"
#include "text/grammar/schema_rules.h"
#include "text/tools/python_call_rules.h"
#include "text/tools/xml_call_rules.h"

namespace shardlm {
namespace {

// The lexer never backs up, so white space before a marker belongs to the same lexeme. Where the
// model has no choice, white space is bounded, as small models would go on with it for ever.
constexpr std::string_view reply_terminals = R"lark(
SOME_TEXT: /(?s:.+)/
GAP: /[ \n]{1,4}/
SPACE: /[ \n]/
LABEL: /"(type|id)"/ WS? ":" WS? /"[A-Za-z0-9_-]{0,40}"/ WS?
LABELS: ("," WS? LABEL){0,2}
OBJECT_BEGIN: SPACES "{" SPACES (/"(type|id)"/ SPACES ":" SPACES STRING SPACES "," SPACES)*
ARGUMENTS_KEY: /"(arguments|parameters)"/
arguments_key[lazy]: WS? LABELS "," WS? ARGUMENTS_KEY WS? ":"
spaced_arguments_key[lazy]: SPACES ("," SPACES LABEL)* "," SPACES ARGUMENTS_KEY SPACES ":"
OBJECT_END: WS? LABELS "}"
tag_end[lazy]: WS? LABELS ("}" WS?){0,2} GAP? "</tool_call>"
list_end[lazy]: OBJECT_END WS? "]"
list_comma[lazy]: OBJECT_END WS? ","
python_end[lazy]: GAP? "</function_calls>"
gemma_end[lazy]: GAP? "<tool_call|>"
LAST_GEMMA_END: (GAP? "<tool_call|>")? GAP?
LAST_PYTHON_END: (GAP? "</function_calls>")? GAP?
LAST_TAG_END: OBJECT_END? (GAP? "</tool_call>")? GAP?
LAST_LIST_END: OBJECT_END? (WS? "]")? GAP?
)lark";

// The rules for one tool's arguments.
struct Arguments {
  const Tool* tool = nullptr;
  // An object, or in Python's and Gemma's forms what follows the opening bracket.
  std::string json;
  // Only for calls in tags.
  std::string xml;
  bool may_be_absent = false;
};

std::string gemma_parameters(SchemaRules& schema, const Tool& tool) {
  if (std::optional<std::string> rule = schema.rule_after_brace()) return *rule;
  throw InputError(
      "tools: this model writes calls in a notation of its own, where the parameters of {} can be "
      "enforced only as a plain object; take anyOf, minProperties and the like off their top "
      "level, "
      "or remove \"strict\"",
      tool.name);
}

class GrammarWriter {
 public:
  GrammarWriter(const ReplyForm& form, const GrammarPlan& plan)
      : form_(form), plan_(plan), rules_(plan.probe) {}

  std::string write() {
    define_json_terminals(rules_);
    define_xml_terminals(rules_);
    define_gemma_terminals(rules_);
    rules_.define("think_begin[lazy]", "GAP? " + lark_literal(form_.thought.begin));
    rules_.define("spaced_think_begin[lazy]", "SPACES " + lark_literal(form_.thought.begin));
    rules_.define("to_think_end[lazy]", "TEXT " + lark_literal(form_.thought.end));
    for (const Tool& tool : form_.tools)
      arguments_.push_back(arguments_of(tool));
    const std::string start = form_.is_harmony() ? start_in_harmony() : start_with_tags();
    return fmt::format("start: {}\n{}{}", start, rules_.text(), reply_terminals);
  }

 private:
  std::string start_in_harmony() {
    std::vector<std::string> objects(arguments_.size());
    std::ranges::transform(arguments_, objects.begin(), &Arguments::json);
    const bool has_content = form_.content_schema && !form_.call_required;
    return write_harmony_rules(rules_, form_, objects, has_content ? content() : "");
  }

  std::string start_with_tags() {
    if (!marker().empty()) rules_.define("to_marker[lazy]", "TEXT " + marker());
    if (!form_.tools.empty())
      is_python() || is_gemma() ? define_headed_call() : define_begun_calls();
    rules_.define("answer", form_.is_free_text() ? free_answer() : fixed_answer());
    rules_.define("thought", thought());

    std::string start = form_.reasoning == Reasoning::open ? "thought" : "answer";
    if (form_.reasoning == Reasoning::possible) {
      start += form_.is_free_text() ? " | spaced_think_begin thought" : " | think_begin thought";
    }
    return start;
  }

  bool is_python() const { return form_.call_syntax == CallSyntax::python; }
  bool is_gemma() const { return form_.call_syntax == CallSyntax::gemma; }

  // In those two forms: from the marker through the bracket that opens the arguments.
  std::string head_of(const Tool& tool) const {
    return lark_literal(is_gemma() ? gemma_call_head(tool) : tool.name + "(");
  }

  // What opens a call, if anything does.
  std::string marker() const {
    if (form_.tools.empty() || form_.call_syntax == CallSyntax::bare_json) return "";
    return lark_literal(call_marker(form_.call_syntax));
  }

  Json parameters_of(const Tool& tool) const {
    if (!tool.strict && !plan_.holds_lenient_tools) return Json::parse(any_object_schema);
    Json schema = parse_json(tool.parameters, tool.name);
    if (&object_schema(schema) != &schema) return schema;
    schema["type"] = "object";
    // A model may not make parameters up, unless the schema leaves room for them.
    const auto mentions = [&](const char* keyword) { return schema.contains(keyword); };
    if (mentions("properties") &&
        std::ranges::none_of(std::array{"additionalProperties", "$ref", "allOf", "anyOf", "oneOf"},
                             mentions)) {
      schema["additionalProperties"] = false;
    }
    return schema;
  }

  Arguments arguments_of(const Tool& tool) {
    SchemaRules schema(rules_, parameters_of(tool),
                       tool.strict ? Strictness::strict : Strictness::lenient,
                       is_gemma() ? Notation::gemma : Notation::loose_json);
    if (is_gemma()) return {.tool = &tool, .json = gemma_parameters(schema, tool)};
    if (is_python()) return {.tool = &tool, .json = python_parameters(rules_, schema, tool)};
    Arguments arguments{.tool = &tool, .json = schema.rule_for(schema.root())};
    if (is_tagged(form_.call_syntax)) {
      // A form that the model was not taught is no reason to refuse a tool.
      const bool is_own = form_.call_syntax == CallSyntax::tagged_xml;
      arguments.xml =
          xml_parameters(rules_, schema, tool, is_own ? schema.strictness() : Strictness::lenient);
    }
    const Json& object = object_schema(schema.root());
    arguments.may_be_absent = std::ranges::all_of(
        std::array{"required", "minProperties", "allOf", "anyOf", "oneOf"},
        [&](const char* keyword) { return member_or_null(object, keyword).empty(); });
    return arguments;
  }

  // A call has begun once the text after a marker names a tool, in any way that the parser reads.
  // Until then the model is free, so it can still speak of the marker. `json_call` ends inside the
  // call's object, and `other_call` after its arguments.
  void define_begun_calls() {
    const bool is_bare = form_.call_syntax == CallSyntax::bare_json;
    const char* begin =
        is_listed(form_.call_syntax) ? R"((SPACES "[")? OBJECT_BEGIN)" : "OBJECT_BEGIN";
    std::vector<std::string> json;
    std::vector<std::string> name_last;
    std::vector<std::string> other;
    for (const auto& [tool, object, xml, may_be_absent] : arguments_) {
      const std::string name = lark_literal(Json(tool->name).dump());
      const std::string head = fmt::format(R"({} "\"name\"" SPACES ":" SPACES {})", begin, name);
      if (is_bare) {
        // With no marker, an object that has only a name is data.
        const char* key = R"( SPACES ("," SPACES LABEL)* "," SPACES ARGUMENTS_KEY SPACES ":")";
        json.push_back(fmt::format("{} WS? {}", rules_.add_lazy(head + key), object));
      } else {
        json.push_back(fmt::format("{} ({}arguments_key WS? {}){}", rules_.add_lazy(head),
                                   may_be_absent ? "spaced_" : "", object,
                                   may_be_absent ? "?" : ""));
      }
      name_last.push_back(
          fmt::format("{} {}", object,
                      rules_.add_lazy(R"(WS? LABELS "," WS? "\"name\"" WS? ":" WS? )" + name)));
      if (is_tagged(form_.call_syntax)) {
        const std::string tag = lark_literal("<function=" + tool->name + ">");
        other.push_back(fmt::format("{} {}", rules_.add_lazy("SPACES " + tag), xml));
      } else {
        const std::string named = fmt::format(R"(SPACES {} ("[CALL_ID]" /[A-Za-z0-9]*/)? "[ARGS]")",
                                              lark_literal(tool->name));
        other.push_back(fmt::format("{} WS? {}", rules_.add_lazy(named), object));
      }
    }
    json.push_back(fmt::format(
        "{} WS? {}", rules_.add_lazy(fmt::format(R"({} ARGUMENTS_KEY SPACES ":")", begin)),
        lark_choice(name_last)));
    rules_.define("json_call", lark_choice(json));
    rules_.define("other_call", lark_choice(other));
  }

  void define_headed_call() {
    std::vector<std::string> calls;
    calls.reserve(arguments_.size());
    for (const Arguments& arguments : arguments_) {
      const std::string head = "SPACES " + head_of(*arguments.tool);
      calls.push_back(fmt::format("{} {}", rules_.add_lazy(head), arguments.json));
    }
    rules_.define("headed_call", lark_choice(calls));
  }

  // From just after a marker: in an answer, and in a thought.
  std::string_view answers_calls() const {
    if (is_python()) return "headed_call (calls | python_end after_call)?";
    if (is_gemma()) return "headed_call (gemma_end answer)?";
    return is_tagged(form_.call_syntax)
               ? "(json_call | other_call) (OBJECT_END? | tag_end after_call)"
               : R"(json_call (OBJECT_END? | list_end "<|/tool_call|>"? after_call | list_comma calls))"
                 " | other_call after_call";
  }

  std::string_view thoughts_calls() const {
    if (is_python()) return "headed_call (thought | LAST_PYTHON_END? | thought_calls)";
    if (is_gemma()) return "headed_call (thought | LAST_GEMMA_END?)";
    return is_tagged(form_.call_syntax)
               ? "(json_call | other_call) (thought | LAST_TAG_END?)"
               : "(json_call | other_call) (thought | LAST_LIST_END? | list_comma thought_calls)";
  }

  std::string free_answer() {
    if (marker().empty()) return "SOME_TEXT? | json_call OBJECT_END?";
    rules_.define("after_call", fmt::format("({} after_marker | SPACE answer)?", marker()));
    rules_.define("calls", answers_calls());
    rules_.define("after_marker", "answer | calls");
    return "SOME_TEXT? | to_marker after_marker";
  }

  std::string content() {
    SchemaRules schema(rules_, parse_json(form_.content_schema.value(), "response_format"),
                       Strictness::strict, Notation::json);
    return rules_.probes() ? schema.rule_for(schema.root()) : schema.delegate(schema.root());
  }

  std::string fixed_answer() {
    std::vector<std::string> answers;
    if (!form_.tools.empty()) answers.push_back("GAP? " + templates_calls());
    if (!form_.call_required) {
      // Many tokens start with a space, but only a thought calls for a new line after it.
      const char* gap = form_.reasoning == Reasoning::none ? R"(" "? )" : "GAP? ";
      answers.push_back(gap + content());
    }
    return lark_choice(answers);
  }

  // A call in a thought is held to its tool too, as the reply may end with it.
  std::string thought() {
    std::string body = "to_think_end answer";
    if (form_.is_free_text()) body += " | SOME_TEXT?";
    if (marker().empty()) return body;
    rules_.define("thought_calls", thoughts_calls());
    return body + " | to_marker (thought | thought_calls)";
  }

  // What follows the marker that opens a call, spaced as the templates do it.
  std::string templates_call(const Arguments& arguments) const {
    const std::string& name = arguments.tool->name;
    if (is_python()) return fmt::format("{} {}", head_of(*arguments.tool), arguments.json);
    if (is_gemma()) {
      return fmt::format("{} {} {}", head_of(*arguments.tool), arguments.json,
                         lark_literal(gemma_call_end));
    }
    if (form_.call_syntax == CallSyntax::tagged_xml) {
      return fmt::format(R"({} {} "\n</tool_call>")", lark_literal("\n<function=" + name + ">"),
                         arguments.xml);
    }
    if (form_.call_syntax == CallSyntax::named_json) {
      return fmt::format(R"({} ("[CALL_ID]" /[A-Za-z0-9]{{9}}/)? "[ARGS]" " "? {})",
                         lark_literal(name), arguments.json);
    }
    const bool tagged = form_.call_syntax == CallSyntax::tagged_json;
    const std::string head =
        fmt::format(R"({}{{"name": {}, "{}":)", tagged ? "\n" : "", Json(name).dump(),
                    form_.call_syntax == CallSyntax::bare_json ? "parameters" : "arguments");
    return fmt::format(R"({} " "? {} {})", lark_literal(head), arguments.json,
                       lark_literal(tagged ? "}\n</tool_call>" : "}"));
  }

  std::string templates_calls() {
    std::vector<std::string> alternatives;
    alternatives.reserve(arguments_.size());
    for (const Arguments& arguments : arguments_)
      alternatives.push_back(templates_call(arguments));
    const std::string call = rules_.add(lark_choice(alternatives));
    if (form_.call_syntax == CallSyntax::bare_json) return rules_.add(call);
    if (is_python()) {
      const std::string more = form_.parallel_calls ? fmt::format(R"(("\n" {})*)", call) : "";
      return fmt::format("{} {} {} {}", marker(), call, more, lark_literal(python_calls_end));
    }
    const bool is_list =
        is_listed(form_.call_syntax) && form_.call_syntax != CallSyntax::named_json;
    std::string calls = call;
    if (form_.parallel_calls) {
      calls += fmt::format(" ({} {})*", is_list ? R"("," GAP?)" : "GAP? " + marker(), call);
    }
    if (!is_list) return fmt::format("{} {}", marker(), calls);
    const std::string end =
        is_mistrals(form_.call_syntax) ? "" : lark_literal(marked_list_end) + '?';
    return fmt::format(R"({} GAP? "[" {} "]" {})", marker(), calls, end);
  }

  const ReplyForm& form_;
  const GrammarPlan& plan_;
  LarkRules rules_;
  std::vector<Arguments> arguments_;
};

}  // namespace

void check_schema_bytes(const ReplyForm& form) {
  size_t bytes = form.content_schema ? form.content_schema->size() : 0;
  for (const Tool& tool : form.tools)
    bytes += tool.strict ? tool.parameters.size() : 0;
  if (bytes > max_schema_bytes) {
    throw InputError("the JSON schemas take {} bytes, and at most {} can be enforced", bytes,
                     max_schema_bytes);
  }
}

std::string reply_grammar(const ReplyForm& form, const GrammarPlan& plan) {
  return GrammarWriter(form, plan).write();
}

}  // namespace shardlm
