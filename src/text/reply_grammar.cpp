#include "text/reply_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "formats/json_file.h"
#include "text/grammar.h"
#include "text/schema.h"
#include "text/schema_numbers.h"
#include "text/schema_size.h"

namespace shardlm {
namespace {

// llguidance numbers its symbols in 16 bits, and a part may take several.
constexpr double max_expanded_size = 30'000;

// The lexer never backs up, so white space before <think> belongs to the same lexeme. All other
// white space is bounded, as small models would go on with it for ever.
constexpr std::string_view lexemes = R"(
TEXT: /(?s:.*)/
GAP: /[ \n]{1,4}/
NO_THOUGHT: TEXT & ~(/[ \t\r\n]*/ "<think>" TEXT)
NO_OBJECT: NO_THOUGHT & ~(/[ \t\r\n]*/ "{" TEXT)
thought[lazy]: GAP? "<think>" TEXT "</think>"
rest_of_thought[lazy]: TEXT "</think>"
raw_value[lazy]: TEXT "</parameter>"
)";

// Lark's strings are JSON's.
std::string literal(std::string_view text) {
  return Json(text).dump();
}

std::string one_of(const std::vector<std::string>& alternatives) {
  return fmt::format("({})", fmt::join(alternatives, " | "));
}

// A strict call is held to all of its schema. Another is held to as much as can be enforced.
enum class Rigor : uint8_t { strict, lenient };

Rigor rigor_of(const Tool& tool) {
  return tool.strict ? Rigor::strict : Rigor::lenient;
}

class GrammarWriter {
 public:
  explicit GrammarWriter(const ReplyForm& form) : form_(form) {}

  std::string write() {
    std::vector<std::string> answers;
    if (!form_.tools.empty()) {
      write_call_rule();
      answers.push_back(form_.call_required || form_.content_schema ? calls() : text_or_calls());
    }
    if (form_.content_schema && !form_.call_required) {
      const Json schema = parse_json(*form_.content_schema, "response_format");
      // Many tokens start with a space, but only a thought calls for a new line after it.
      const char* gap = form_.reasoning == Reasoning::none ? R"(" "? )" : "GAP? ";
      answers.push_back(gap + json_rule(schema, Rigor::strict));
    }
    std::string_view thought;
    if (form_.reasoning == Reasoning::possible) thought = "thought?";
    if (form_.reasoning == Reasoning::open) thought = "rest_of_thought";
    return fmt::format("start: {} {}\n{}{}", thought, one_of(answers), rules_, lexemes);
  }

 private:
  std::string add_rule(std::string_view body, std::string_view options = "") {
    std::string name = fmt::format("rule_{}", rule_count_++);
    rules_ += fmt::format("{}{}: {}\n", name, options, body);
    // Each parameter of an XML call has a copy of the schema's definitions.
    if (rules_.size() > 8 * max_schema_bytes) throw InputError("the tools' schemas are too large");
    return name;
  }

  std::string json_rule(Json schema, Rigor rigor) {
    if (schema == true) schema = Json::object();
    if (!schema.is_object()) throw InputError("a JSON schema must be an object");
    limit_numbers(schema);
    expanded_size_ += expanded_schema_size(schema);
    if (expanded_size_ > max_expanded_size) {
      throw InputError(
          "the JSON schema is too complex to enforce; use fewer allOf and oneOf, and no other "
          "keywords beside a $ref or an anyOf");
    }
    schema["x-guidance"] = {{"whitespace_pattern", R"( |\n[ \t]{0,40})"},
                            {"lenient", rigor == Rigor::lenient}};
    return add_rule("%json " + schema.dump());
  }

  std::string json_arguments(const Tool& tool) {
    Json schema = parse_json(tool.parameters, tool.name);
    schema["type"] = "object";
    // A model may not make parameters up, unless the schema leaves room for them.
    const auto mentions = [&](const char* keyword) { return schema.contains(keyword); };
    if (mentions("properties") &&
        std::ranges::none_of(std::array{"additionalProperties", "$ref", "allOf", "anyOf", "oneOf"},
                             mentions)) {
      schema["additionalProperties"] = false;
    }
    return json_rule(std::move(schema), rigor_of(tool));
  }

  // With its closing tag. A string stands there as it is, and anything else as JSON.
  std::string xml_value(const Tool& tool, const Json& root, const std::string& name) {
    const Json* named = property_schema(root, name);
    Json schema = named != nullptr && named->is_object() ? *named : Json::object();
    const ValueKinds kinds = value_kinds(schema, root);
    if (kinds.types.contains("string")) {
      if (!tool.strict || !kinds.limits_text) return "raw_value";
      throw InputError(
          "tools: this model writes strings unquoted, so the pattern, format or length of {}'s "
          "parameter {} cannot be enforced; remove that or \"strict\"",
          tool.name, name);
    }
    std::vector<std::string> values;
    values.reserve(kinds.texts.size() + 1);
    for (const std::string& text : kinds.texts)
      values.push_back(literal(text + "\n</parameter>"));
    if (!kinds.only_text() || values.empty()) {
      for (const char* keyword : {"$defs", "definitions"}) {
        if (root.contains(keyword)) schema[keyword] = root[keyword];
      }
      values.push_back(json_rule(std::move(schema), rigor_of(tool)) + R"( "\n</parameter>")");
    }
    return one_of(values);
  }

  std::string xml_arguments(const Tool& tool) {
    const Json root = parse_json(tool.parameters, tool.name);
    for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}) {
      if (!tool.strict || !root.contains(keyword)) continue;
      throw InputError(
          "tools: for this model, the parameters of a strict tool cannot start with {}", keyword);
    }
    const Json required = root.value("required", Json::array());
    const Json properties = root.value("properties", Json::object());
    std::string sequence;
    for (const auto& [name, schema] : properties.items()) {
      const bool is_required = std::ranges::find(required, Json(name)) != required.end();
      sequence += fmt::format(R"(({} {} "\n"){} )", literal("<parameter=" + name + ">\n"),
                              xml_value(tool, root, name), is_required ? "" : "?");
    }
    return sequence;
  }

  // What follows the marker that opens a call, spaced as the templates do it.
  std::string call_of(const Tool& tool) {
    if (form_.call_syntax == CallSyntax::tagged_xml) {
      return fmt::format(R"({} {} "</function>\n</tool_call>")",
                         literal("\n<function=" + tool.name + ">\n"), xml_arguments(tool));
    }
    const bool tagged = form_.call_syntax == CallSyntax::tagged_json;
    const std::string head =
        fmt::format(R"({}{{"name": {}, "{}":)", tagged ? "\n" : "", literal(tool.name),
                    form_.call_syntax == CallSyntax::bare_json ? "parameters" : "arguments");
    return fmt::format(R"({} " "? {} {})", literal(head), json_arguments(tool),
                       literal(tagged ? "}\n</tool_call>" : "}"));
  }

  void write_call_rule() {
    std::vector<std::string> alternatives;
    alternatives.reserve(form_.tools.size());
    for (const Tool& tool : form_.tools)
      alternatives.push_back(add_rule(call_of(tool)));
    rules_ += fmt::format("call: {}\n", one_of(alternatives));
  }

  // The marker that opens the first call, and all that follows it.
  std::pair<std::string, std::string> call_sequence() const {
    const bool more = form_.parallel_calls;
    if (form_.call_syntax == CallSyntax::bare_json) return {"", "call"};
    if (form_.call_syntax == CallSyntax::json_list) {
      return {literal(call_list_begin),
              fmt::format(R"(GAP? "[" call {} "]")", more ? R"(("," GAP? call)*)" : "")};
    }
    return {literal(call_begin), more ? R"(call (GAP? "<tool_call>" call)*)" : "call"};
  }

  std::string calls() const {
    const auto [marker, rest] = call_sequence();
    return fmt::format("GAP? {} {}", marker, rest);
  }

  std::string text_or_calls() {
    const auto [marker, rest] = call_sequence();
    if (marker.empty()) return "NO_OBJECT | call";
    return fmt::format("NO_THOUGHT | {} {}", add_rule("NO_THOUGHT " + marker, "[lazy]"), rest);
  }

  const ReplyForm& form_;
  std::string rules_;
  int rule_count_ = 0;
  double expanded_size_ = 0;
};

}  // namespace

std::optional<std::string> reply_grammar(const ReplyForm& form) {
  const bool holds_calls = form.call_required || std::ranges::any_of(form.tools, &Tool::strict);
  if (!holds_calls && !form.content_schema) return std::nullopt;

  size_t bytes = form.content_schema ? form.content_schema->size() : 0;
  for (const Tool& tool : form.tools)
    bytes += tool.parameters.size();
  if (bytes > max_schema_bytes) {
    throw InputError("the JSON schemas take {} bytes, and at most {} can be enforced", bytes,
                     max_schema_bytes);
  }
  return GrammarWriter(form).write();
}

}  // namespace shardlm
