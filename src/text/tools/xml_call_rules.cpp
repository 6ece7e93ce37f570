#include "text/tools/xml_call_rules.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json/json_member.h"
#include "text/grammar/schema.h"
#include "text/grammar/text_terminal.h"

namespace shardlm {
namespace {

class XmlWriter {
 public:
  XmlWriter(LarkRules& rules, SchemaRules& schema, const Tool& tool, Strictness strictness)
      : rules_(rules), schema_(schema), tool_(tool), strictness_(strictness) {}

  std::string parameters() {
    const Members members = read_members();
    const std::string named = rules_.new_name();
    std::vector<std::string> alternatives;
    alternatives.reserve(members.named.size() + 1);
    for (const auto& [name, property] : members.named) {
      alternatives.push_back(
          parameter(lark_literal(name + ">"), name, *property, alternatives.size()));
    }
    if (members.others != nullptr) {
      std::string key = R"(/[^<>\n]+>/)";
      for (const std::string& name : members.taken)
        key += " & ~" + lark_literal(name + ">");
      alternatives.push_back(
          parameter(rules_.add_terminal(key), "of another name", *members.others, Members::bits));
    }
    if (alternatives.empty()) return "WS? FUNCTION_END";

    const std::string required = members.has_required();
    const std::string all = members.has_all();
    rules_.define(named + "::_", fmt::format("{}", fmt::join(alternatives, "\n | ")));
    rules_.define(next_ + "::_",
                  fmt::format("\"<parameter=\" {}::_ %if not({})\n | FUNCTION_END %if {}", named,
                              all, required));
    rules_.define(raw_ + "::_", fmt::format("raw_to_next {0}::_ %if and({1}, not({2}))\n"
                                            " | raw_to_end %if and({1}, not({2}))\n"
                                            " | raw_only_to_next {0}::_ %if not({1})\n"
                                            " | raw_only_to_end %if {2}",
                                            named, required, all));
    return rules_.add(fmt::format("WS? {}::0x0", next_));
  }

 private:
  void refuse_if_strict(const std::string& what) const {
    if (strictness_ == Strictness::lenient) return;
    throw InputError(
        "tools: this model writes calls as XML, where {} cannot be enforced; remove that or "
        "\"strict\"",
        what);
  }

  Members read_members() const {
    const Json& root = object_schema(schema_.root());
    for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf", "minProperties"}) {
      if (root.contains(keyword)) refuse_if_strict(fmt::format("{}'s {}", tool_.name, keyword));
    }
    std::optional<Members> members = Members::of(root);
    if (!members) {
      refuse_if_strict(fmt::format("{}'s list of required parameters", tool_.name));
      members = Members::of(Json::object());
    }
    return std::move(*members);
  }

  // An alternative from the parameter's name on. A string stands there as it is, and anything else
  // as JSON or as Python writes it.
  std::string parameter(const std::string& key, const std::string& name, const Json& property,
                        size_t index) {
    const ValueKinds kinds = value_kinds(property, schema_.root());
    std::optional<std::vector<std::string>> words = limited_texts(kinds, name);
    if (!words) return fmt::format("{} {}", key, Members::step(index, raw_));

    for (const std::string& text : kinds.texts)
      words->push_back(lark_literal(text));
    for (const std::string& word : kinds.words)
      words->push_back(lark_literal(word));
    std::vector<std::string> values;
    if (!words->empty()) {
      values.push_back(rules_.add_lazy(lark_choice(*words) + R"( "\n"? "</parameter>")"));
    }
    for (const std::string& rule : json_rules(kinds, property, values.empty()))
      values.push_back(rule + R"( WS? "</parameter>")");
    return fmt::format(R"({} {}? {} WS? {})", key,
                       kinds.types.contains("string") || !kinds.texts.empty() ? R"("\n")" : "WS",
                       lark_choice(values), Members::step(index, next_));
  }

  // A terminal for each kind of string that may be there, or none if any may.
  std::optional<std::vector<std::string>> limited_texts(const ValueKinds& kinds,
                                                        const std::string& name) const {
    std::vector<std::string> terminals;
    for (const Json* option : kinds.options) {
      if (!value_kinds(*option, schema_.root()).types.contains("string")) continue;
      const auto is_set = [&](const char* keyword) { return option->contains(keyword); };
      if (std::ranges::none_of(std::array{"format", "maxLength", "minLength", "pattern"}, is_set)) {
        return std::nullopt;
      }
      const std::optional<std::string> terminal = limited_text(*option);
      if (!terminal || !rules_.compiles(*terminal)) {
        refuse_if_strict(
            fmt::format("the pattern, format or length of {}'s parameter {}", tool_.name, name));
        return std::nullopt;
      }
      terminals.push_back(*terminal);
    }
    if (terminals.empty() && kinds.types.contains("string")) return std::nullopt;
    return terminals;
  }

  static std::optional<std::string> limited_text(const Json& schema) {
    const std::optional<std::string> terminal = unescaped_text_terminal(schema);
    if (!terminal) return std::nullopt;
    // The reader takes a line end off each side.
    return fmt::format(R"(({} & ~/(?s:\n.*|.*\n|.*<\/parameter>.*)/))", *terminal);
  }

  // For the values that are neither strings nor Python's words.
  std::vector<std::string> json_rules(const ValueKinds& kinds, const Json& property, bool needed) {
    if (!kinds.types.contains("string")) {
      if (kinds.only_text() && !needed) return {};
      return {schema_.rule_for(property)};
    }
    // Here quotes would become part of a string.
    std::vector<std::string> rules;
    for (const Json* option : kinds.options) {
      Json others = *option;
      Json& types = others["type"] = Json::array();
      for (const Json& type : member_or_null(*option, "type")) {
        if (type != "string") types.push_back(type);
      }
      if (!types.empty()) rules.push_back(schema_.delegate(others));
    }
    return rules;
  }

  LarkRules& rules_;
  SchemaRules& schema_;
  const Tool& tool_;
  Strictness strictness_;
  // Rules that start at a tag, and in a value that may be any text.
  std::string next_ = rules_.new_name();
  std::string raw_ = rules_.new_name();
};

}  // namespace

// A value that may be any text ends at the first </parameter> that the call's next tag follows.
// Where that tag would be the wrong one, its start is ruled out, so the model writes the other.
void define_xml_terminals(LarkRules& rules) {
  rules.define("TO_NEXT", R"("</parameter>" SPACES "<parameter=")");
  // Some models leave the first of these out.
  rules.define("FUNCTION_END", R"("</function>" | "</tool_call>")");
  rules.define("TO_END", R"("</parameter>" SPACES FUNCTION_END)");
  rules.define("raw_to_next[lazy]", "TEXT TO_NEXT");
  rules.define("raw_to_end[lazy]", "TEXT TO_END");
  rules.define("raw_only_to_next[lazy]",
               R"((TEXT TO_NEXT) & ~(TEXT (TO_END | "\n</parameter>\n</") TEXT))");
  rules.define("raw_only_to_end[lazy]",
               R"((TEXT TO_END) & ~(TEXT (TO_NEXT | "\n</parameter>\n<p") TEXT))");
}

std::string xml_parameters(LarkRules& rules, SchemaRules& schema, const Tool& tool,
                           Strictness strictness) {
  return XmlWriter(rules, schema, tool, strictness).parameters();
}

}  // namespace shardlm
