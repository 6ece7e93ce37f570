#include "text/grammar/schema_rules.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "formats/json/json_member.h"
#include "text/grammar/gemma_terminals.h"
#include "text/grammar/pattern_terminal.h"
#include "text/grammar/schema.h"
#include "text/grammar/schema_limits.h"
#include "text/grammar/text_terminal.h"

namespace shardlm {
namespace {

using Keywords = std::set<std::string_view>;

// White space is bounded, as small models would go on with it for ever.
constexpr std::string_view json_space = R"( |\n[ \t]{0,40})";

// Each applies to one type, and the rules here enforce it.
constexpr auto plain_keywords = std::to_array<std::string_view>(
    {"additionalProperties", "format", "items", "maxItems", "maxLength", "maxProperties",
     "minItems", "minLength", "minProperties", "pattern", "properties", "propertyNames", "required",
     "type"});

constexpr std::string_view other_keywords =
    " $dynamicRef $recursiveRef $ref additionalItems allOf anyOf const contains dependencies "
    "dependentRequired dependentSchemas else enum exclusiveMaximum exclusiveMinimum if "
    "maxContains maximum minContains minimum multipleOf not oneOf "
    "patternProperties prefixItems then unevaluatedItems unevaluatedProperties uniqueItems ";

const Json& anything() {
  static const Json schema = Json::object();
  return schema;
}

bool is_plain_keyword(std::string_view keyword) {
  return std::ranges::count(plain_keywords, keyword) > 0;
}

// Those that limit a value.
Keywords keywords_of(const Json& schema) {
  Keywords keywords;
  for (const auto& [key, value] : schema.get_ref<const Json::object_t&>()) {
    if (is_plain_keyword(key) || other_keywords.find(' ' + key + ' ') != std::string_view::npos) {
      keywords.insert(key);
    }
  }
  return keywords;
}

Json only(const Json& schema, std::initializer_list<const char*> keywords) {
  Json part = Json::object();
  for (const char* keyword : keywords) {
    if (schema.contains(keyword)) part[keyword] = schema[keyword];
  }
  return part;
}

// As many of `item` as the schema's bounds allow, with commas between them.
std::optional<std::string> separated(const std::string& item, const Json& schema,
                                     const char* least_key, const char* most_key) {
  const std::optional<std::string> more = repeats(schema, least_key, most_key, 1);
  if (!more) return std::nullopt;
  const std::string rest = more == "{0,0}" ? "" : fmt::format(R"(("," WS? {} WS?){})", item, *more);
  return fmt::format("WS? ({} WS? {}){}", item, rest,
                     member_or_null(schema, least_key) > 0 ? "" : "?");
}

std::optional<std::string> constant_texts(const Json& values) {
  if (!values.is_array() || values.empty()) return std::nullopt;
  std::vector<std::string> texts;
  for (const Json& value : values) {
    if (!value.is_string()) return std::nullopt;
    texts.push_back(lark_literal(value.dump()));
  }
  return lark_choice(texts);
}

// Points the references into a copy of the root, and returns whether there are any.
bool redirect_references(Json& value) {
  if (!value.is_structured()) return false;
  bool found = false;
  for (const auto& [key, item] : value.items()) {
    if (key == "$ref" && item.is_string() && item.get_ref<std::string&>().starts_with('#')) {
      item = "#/$defs/root" + (item == "#/" ? "" : item.get<std::string>().substr(1));
      found = true;
    } else if (key != "const" && key != "enum") {
      found = redirect_references(item) || found;
    }
  }
  return found;
}

// Takes `keyword` out wherever it stands beside `beside`.
Json without(Json schema, const char* keyword, const char* beside) {
  for_each_schema(schema, [&](Json& part) {
    if (part.contains(beside)) part.erase(keyword);
  });
  return schema;
}

}  // namespace

std::optional<Members> Members::of(const Json& schema) {
  const Json& properties = member_or_null(schema, "properties");
  const Json& required = member_or_null(schema, "required");
  if (!(properties.is_null() || properties.is_object()) ||
      !(required.is_null() || required.is_array()) || required.size() > bits) {
    return std::nullopt;
  }
  Members members;
  const Json* others = find_member(schema, "additionalProperties");
  if (others == nullptr) others = &anything();
  if (*others != false) members.others = others;

  std::set<std::string> seen;
  for (const Json& name : required) {
    if (!name.is_string()) return std::nullopt;
    if (!seen.insert(name).second) continue;
    const Json* property = find_member(properties, name.get<std::string>());
    members.named.push_back({name, property != nullptr ? property : others});
  }
  members.required = members.named.size();
  for (const auto& [name, property] : properties.items()) {
    if (seen.insert(name).second && property != false) members.named.push_back({name, &property});
  }
  members.taken.assign(seen.begin(), seen.end());
  return members;
}

std::string Members::has_required() const {
  return required == 0 ? "true" : fmt::format("is_ones([0:{}])", required);
}

std::string Members::has_all() const {
  if (others != nullptr || named.size() > bits) return "not(true)";
  return named.empty() ? "true" : fmt::format("is_ones([0:{}])", named.size());
}

std::string Members::step(size_t index, const std::string& next) {
  if (index >= bits) return next + "::_";
  return fmt::format("{0}::set_bit({1}) %if bit_clear({1})", next, index);
}

void define_json_terminals(LarkRules& rules) {
  // Wider than json_space, as a call under `auto` is laid out as the model likes.
  rules.define("WS", R"(/ {1,4}|\t| ?(\r?\n){1,2}[ \t]{0,40}/)");
  rules.define("INTEGER", "/-?(0|[1-9][0-9]*)/");
  rules.define("NUMBER", R"(/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/)");
  // Half of a surrogate pair is no character.
  rules.define("CODE", R"(/\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})/ | )"
                       R"(/\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})/)");
  rules.define("STRING", R"("\"" (/[^"\\\x00-\x1f]|\\["\\\/bfnrt]/ | CODE)* "\"")");
  // Each is one character once it is repaired, which an unknown escape is not.
  rules.define("LOOSE_CHARACTER", R"(/[^"\\]|\\["'\\\/bfnrt]/ | CODE)");
  rules.define("LOOSE_STRING", R"("\"" (/[^"\\]|\\[^u]/ | CODE)* "\"")");
}

SchemaRules::SchemaRules(LarkRules& rules, Json root, Strictness strictness, Notation notation)
    : rules_(rules), root_(std::move(root)), strictness_(strictness), notation_(notation) {
  clean_schema(root_, strictness);
}

std::string SchemaRules::rule_for(const Json& schema) {
  std::string name = referred(schema);
  write_referred();
  return name;
}

std::optional<std::string> SchemaRules::rule_after_brace() {
  const Json& schema = object_schema(root_);
  std::optional<std::string> body;
  if (strictness_ == Strictness::lenient) {
    body = object(schema, "");
    if (!body) body = object(anything(), "");
  } else if (std::ranges::all_of(keywords_of(schema), is_plain_keyword)) {
    body = object(schema, "");
  }
  write_referred();
  return body ? std::optional(rules_.add(*body)) : std::nullopt;
}

void SchemaRules::write_referred() {
  while (!unwritten_.empty()) {
    const Json* target = unwritten_.back();
    unwritten_.pop_back();
    rules_.define(targets_.at(target), value(*target));
  }
}

std::string SchemaRules::referred(const Json& target) {
  const auto [entry, is_new] = targets_.try_emplace(&target);
  if (is_new) {
    entry->second = rules_.new_name();
    unwritten_.push_back(&target);
  }
  return entry->second;
}

std::string SchemaRules::value(const Json& schema) {
  if (notation_ == Notation::gemma && schema == true) return referred(anything());
  std::optional<std::string> plain = schema.is_object() ? plain_value(schema) : std::nullopt;
  return plain ? std::move(*plain) : delegate(schema);
}

std::optional<std::string> SchemaRules::plain_value(const Json& schema) {
  Keywords keywords = keywords_of(schema);
  if (keywords == Keywords{"$ref"}) {
    const Json* target = referenced_schema(schema, root_);
    return target != nullptr ? std::optional(referred(*target)) : std::nullopt;
  }
  if (keywords == Keywords{"anyOf"} ||
      (keywords == Keywords{"allOf"} && schema["allOf"].size() == 1) ||
      (keywords == Keywords{"oneOf"} && strictness_ == Strictness::lenient)) {
    return any_of(member_or_null(schema, *keywords.begin()));
  }
  Json type = member_or_null(schema, "type");
  if (notation_ == Notation::gemma) {
    keywords.erase("type");
    if (keywords == Keywords{"const"} || keywords == Keywords{"enum"}) {
      return gemma_constants(schema);
    }
    // %json would take any value, but only as JSON.
    if (type.is_null()) type = {"null", "boolean", "number", "string", "array", "object"};
  }
  if (type == "string") keywords.erase("type");
  if (keywords == Keywords{"const"} || keywords == Keywords{"enum"}) {
    const auto texts =
        constant_texts(schema.value("enum", Json::array({schema.value("const", Json())})));
    return texts ? std::optional(rules_.add_terminal(*texts)) : std::nullopt;
  }
  if (type.empty() || !std::ranges::all_of(keywords, is_plain_keyword)) return std::nullopt;
  std::vector<std::string> alternatives;
  // A type that is no list iterates as itself.
  for (const Json& name : type) {
    std::optional<std::string> alternative = typed(name, schema);
    if (!alternative) return std::nullopt;
    alternatives.push_back(std::move(*alternative));
  }
  return lark_choice(alternatives);
}

// Only strings are written otherwise than in JSON, so the other values are left to %json.
std::optional<std::string> SchemaRules::gemma_constants(const Json& schema) {
  const Json& type = member_or_null(schema, "type");
  const Json values = schema.value("enum", Json::array({schema.value("const", Json())}));
  const bool takes_text = type.is_null() || std::ranges::count(type, Json("string")) > 0;
  if (!takes_text || !values.is_array()) return std::nullopt;
  std::vector<std::string> texts;
  Json others = only(schema, {"type"});
  for (const Json& value : values) {
    const auto text = value.is_string() ? gemma_constant(value.get<std::string>()) : std::nullopt;
    if (text) {
      texts.push_back(*text);
    } else {
      others["enum"].push_back(value);
    }
  }
  if (texts.empty()) return std::nullopt;
  const std::string terminal = rules_.add_terminal(lark_choice(texts));
  return others.contains("enum") ? fmt::format("{} | {}", terminal, delegate(others)) : terminal;
}

std::optional<std::string> SchemaRules::any_of(const Json& options) {
  if (!options.is_array()) return std::nullopt;
  std::vector<std::string> alternatives;
  for (const Json& option : options) {
    if (option != false) alternatives.push_back(referred(option));
  }
  return alternatives.empty() ? std::nullopt : std::optional(lark_choice(alternatives));
}

std::optional<std::string> SchemaRules::typed(const Json& type, const Json& schema) {
  if (type == "null") return notation_ == Notation::gemma ? R"("null" | "None")" : R"("null")";
  if (type == "boolean") return R"("true" | "false")";
  if (type == "integer") return "INTEGER";
  if (type == "number") return "NUMBER";
  if (type == "string") return text(schema);
  if (type == "array") return list(schema);
  return type == "object" ? object(schema, R"("{")") : std::nullopt;
}

std::string SchemaRules::any_string() const {
  if (notation_ == Notation::gemma) return "GEMMA_STRING";
  return notation_ == Notation::loose_json ? "LOOSE_STRING" : "STRING";
}

std::string SchemaRules::text(const Json& schema) {
  Json limits = only(schema, {"format", "maxLength", "minLength", "pattern"});
  if (limits.empty()) return any_string();
  if (notation_ == Notation::gemma) {
    const std::optional<std::string> inside = unescaped_text_terminal(limits);
    if (inside && rules_.compiles(*inside)) return rules_.add_terminal(gemma_string(*inside));
    if (strictness_ == Strictness::lenient) return any_string();
  }
  if (notation_ == Notation::loose_json && only(limits, {"format", "pattern"}).empty()) {
    const std::optional<std::string> lengths = repeats(limits, "minLength", "maxLength", 0);
    if (lengths && lengths != "{0,0}") {
      return rules_.add_terminal(fmt::format(R"("\"" LOOSE_CHARACTER{} "\"")", *lengths));
    }
  }
  const std::string* pattern = find_string(limits, "pattern");
  if (pattern != nullptr && has_lookahead(*pattern)) {
    if (const std::optional<std::string> inside = text_terminal(limits)) {
      // The pattern knows nothing of JSON's escapes, so the text has none.
      const std::string quoted = fmt::format(R"("\"" ({} & /[^"\\\x00-\x1f]*/) "\"")", *inside);
      if (rules_.compiles(quoted)) return rules_.add_terminal(quoted);
    }
  }
  limits["type"] = "string";
  return delegate(limits);
}

std::optional<std::string> SchemaRules::list(const Json& schema) {
  const Json& items = schema.contains("items") ? schema["items"] : anything();
  if (!items.is_object()) return std::nullopt;
  const auto inside = separated(referred(items), schema, "minItems", "maxItems");
  return inside ? std::optional(fmt::format(R"("[" {} "]")", *inside)) : std::nullopt;
}

// An object that bounds the number of its properties, and names none of them.
std::optional<std::string> SchemaRules::counted_map(const Json& schema, const Members& members,
                                                    std::string_view opening) {
  if (!schema.contains("propertyNames") || !members.taken.empty() || members.others == nullptr) {
    return std::nullopt;
  }
  const std::string pair = rules_.add(
      fmt::format(R"({} WS? ":" WS? {})", other_key(schema, members), referred(*members.others)));
  const auto inside = separated(pair, schema, "minProperties", "maxProperties");
  return inside ? std::optional(fmt::format(R"({} {} "}}")", opening, *inside)) : std::nullopt;
}

std::optional<std::string> SchemaRules::object(const Json& schema, std::string_view opening) {
  std::optional<Members> members = Members::of(schema);
  if (!members) return std::nullopt;
  if (schema.contains("minProperties") || schema.contains("maxProperties")) {
    return counted_map(schema, *members, opening);
  }
  // One of those names could be a property's, with another schema.
  if (schema.contains("propertyNames") && !member_or_null(schema, "properties").empty()) {
    members->others = nullptr;
  }
  const std::string member = rules_.new_name();
  const std::string rest = rules_.new_name();
  std::vector<std::string> alternatives;
  const auto add = [&](const std::string& key, const Json& property, size_t index) {
    const std::string pair =
        rules_.add(fmt::format(R"({} WS? ":" WS? {} WS?)", key, referred(property)));
    alternatives.push_back(fmt::format("{} {}", pair, Members::step(index, rest)));
  };
  for (const auto& [name, property] : members->named) {
    add(notation_ == Notation::gemma ? rules_.add_terminal(gemma_key(name))
                                     : lark_literal(Json(name).dump()),
        *property, alternatives.size());
  }
  if (members->others != nullptr) add(other_key(schema, *members), *members->others, Members::bits);
  if (alternatives.empty()) return fmt::format(R"({} WS? "}}")", opening);

  rules_.define(member + "::_", fmt::format("{}", fmt::join(alternatives, "\n | ")));
  rules_.define(rest + "::_", fmt::format("\"}}\" %if {}\n | \",\" WS? {}::_ %if not({})",
                                          members->has_required(), member, members->has_all()));
  std::string body = fmt::format("{} WS? {}::0x0", opening, member);
  if (members->required == 0) body += fmt::format(R"( | {} WS? "}}")", opening);
  return rules_.add(body);
}

std::string SchemaRules::other_key(const Json& schema, const Members& members) {
  if (const Json* names = find_member(schema, "propertyNames");
      names != nullptr && *names != true) {
    const Json* target = referenced_schema(*names, root_);
    if (target != nullptr) names = target;
    if (member_or_null(*names, "type") == "string") return referred(*names);
    Json as_text = names->is_object() ? *names : Json::object();
    as_text["type"] = "string";
    // pydantic lists the keys of an enum of numbers as numbers.
    if (member_or_null(as_text, "enum").is_array()) {
      for (Json& name : as_text["enum"]) {
        if (!name.is_string()) name = name.dump();
      }
    }
    return delegate(as_text);
  }
  if (notation_ == Notation::gemma) return rules_.add_terminal(gemma_key_other_than(members.taken));
  const std::optional<std::string> taken = constant_texts(members.taken);
  return taken ? rules_.add_terminal(fmt::format("{} & ~{}", any_string(), *taken)) : any_string();
}

std::string SchemaRules::delegate(const Json& schema) {
  std::string& name = delegated_[schema.dump()];
  if (!name.empty()) return name;
  if (rules_.probes()) {
    for (const Json& candidate : stand_ins(schema)) {
      try {
        const std::string body = json_body(candidate);
        if (rules_.compiles(body)) return name = rules_.add(body);
      } catch (const InputError&) {
        continue;
      }
    }
  }
  return name = rules_.add(json_body(schema));
}

// The schema, and then less and less of it.
std::vector<Json> SchemaRules::stand_ins(const Json& schema) const {
  // zod says the same thing twice, as a format and as a pattern.
  std::vector<Json> candidates{schema, without(schema, "format", "pattern"),
                               without(schema, "pattern", "format")};
  if (strictness_ == Strictness::lenient) {
    candidates.insert(candidates.end(),
                      {without(schema, "pattern", "pattern"), only(schema, {"type"}), anything()});
  }
  candidates.erase(std::ranges::unique(candidates).begin(), candidates.end());
  return candidates;
}

std::string SchemaRules::json_body(const Json& schema) {
  Json whole = schema == true ? anything() : schema;
  if (!whole.is_object()) throw InputError("a JSON schema must be an object");
  if (&schema != &root_ && redirect_references(whole)) {
    Json root = root_;
    redirect_references(root);
    root.erase("$id");
    whole["$defs"] = Json{{"root", std::move(root)}};
  }
  limit_numbers(whole);
  rules_.count_expansion(expanded_schema_size(whole));
  whole["x-guidance"] = {{"whitespace_pattern", json_space},
                         {"lenient", strictness_ == Strictness::lenient}};
  return "%json " + whole.dump();
}

}  // namespace shardlm
