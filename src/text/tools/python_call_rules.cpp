#include "text/tools/python_call_rules.h"

#include <fmt/ranges.h>

#include <optional>
#include <vector>

#include "base/error.h"
#include "text/grammar/schema.h"

namespace shardlm {
namespace {

Members keywords_of(const SchemaRules& schema, const Tool& tool) {
  const auto refuse_if_strict = [&](std::string_view what) {
    if (schema.strictness() == Strictness::lenient) return;
    throw InputError(
        "tools: this model writes calls as Python, where {}'s {} cannot be enforced; remove that "
        "or \"strict\"",
        tool.name, what);
  };
  const Json& root = object_schema(schema.root());
  for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf", "minProperties", "maxProperties",
                              "patternProperties", "propertyNames"}) {
    if (root.contains(keyword)) refuse_if_strict(keyword);
  }
  if (std::optional<Members> members = Members::of(root)) return *members;
  refuse_if_strict("list of required parameters");
  static const Json any_object = Json::object();
  return Members::of(any_object).value();
}

}  // namespace

std::string python_parameters(LarkRules& rules, SchemaRules& schema, const Tool& tool) {
  const Members members = keywords_of(schema, tool);
  const std::string argument = rules.new_name();
  const std::string next = rules.new_name();
  std::vector<std::string> alternatives;
  const auto add = [&](const std::string& key, const Json& property, size_t index) {
    alternatives.push_back(
        fmt::format("{} {} {}", key, schema.rule_for(property), Members::step(index, next)));
  };
  for (const auto& [name, property] : members.named) {
    add(lark_literal(name + "="), *property, alternatives.size());
  }
  if (members.others != nullptr) {
    std::string key = "/[A-Za-z_][A-Za-z0-9_]*=/";
    for (const std::string& name : members.taken)
      key += " & ~" + lark_literal(name + "=");
    add(rules.add_terminal(key), *members.others, Members::bits);
  }
  if (alternatives.empty()) return rules.add(lark_literal(")"));

  rules.define(argument + "::_", fmt::to_string(fmt::join(alternatives, "\n | ")));
  const auto define_place = [&](const std::string& name, std::string_view separator) {
    rules.define(name + "::_", fmt::format("{}{}::_ %if not({})\n | \")\" %if {}", separator,
                                           argument, members.has_all(), members.has_required()));
  };
  const std::string first = rules.new_name();
  define_place(first, "");
  define_place(next, R"("," " "? )");
  return rules.add(first + "::0x0");
}

}  // namespace shardlm
