#include "text/grammar/schema_cleanup.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "formats/json/json_file.h"
#include "formats/json/json_member.h"
#include "text/grammar/pattern_terminal.h"

namespace shardlm {
namespace {

// llguidance's.
constexpr auto known_formats = std::to_array<std::string_view>(
    {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"});

// Counting takes some states of the lexer for each character, and a long text would use them up.
constexpr int max_counted_length = 2048;

// Whether each option requires another constant of this property.
bool tells_apart(const std::string& name, const Json& options) {
  std::set<std::string> seen;
  return std::ranges::all_of(options, [&](const Json& option) {
    const Json& required = member_or_null(option, "required");
    const Json& property = member_or_null(member_or_null(option, "properties"), name);
    const std::string* tag = find_string(property, "const");
    return member_or_null(option, "type") == "object" && required.is_array() &&
           std::ranges::count(required, Json(name)) > 0 && tag != nullptr &&
           seen.insert(*tag).second;
  });
}

bool is_tagged_union(const Json& schema) {
  const Json& options = member_or_null(schema, "oneOf");
  if (!options.is_array() || options.empty() || schema.contains("anyOf")) return false;
  if (schema.contains("discriminator")) return true;
  const Json& properties = member_or_null(options.front(), "properties");
  if (!properties.is_object()) return false;
  for (const auto& [name, property] : properties.items()) {
    if (property.contains("const") && tells_apart(name, options)) return true;
  }
  return false;
}

// zod writes a string's several patterns as an allOf, where no lookahead could be enforced.
void join_patterns(Json& schema) {
  const Json& parts = member_or_null(schema, "allOf");
  if (!parts.is_array() || schema.contains("pattern")) return;
  std::string joined = "^";
  bool looks_ahead = false;
  for (const Json& part : parts) {
    const std::string* pattern = find_string(part, "pattern");
    const size_t keywords = member_or_null(part, "type") == "string" ? 2 : 1;
    if (pattern == nullptr || part.size() > keywords) return;
    looks_ahead = looks_ahead || has_lookahead(*pattern);
    joined += (pattern->starts_with('^') ? "(?=(?:" : R"((?=[\s\S]*(?:)") + *pattern + "))";
  }
  if (!looks_ahead) return;
  schema.erase("allOf");
  schema["pattern"] = joined;
}

// pydantic splits what it asks of a dict's keys between these two keywords.
void join_key_limits(Json& schema) {
  const Json& patterns = member_or_null(schema, "patternProperties");
  const Json& names = member_or_null(schema, "propertyNames");
  if (!patterns.is_object() || patterns.size() != 1 || !names.is_object() ||
      names.contains("pattern") || names.contains("$ref") || schema.contains("properties")) {
    return;
  }
  Json values = patterns.front();
  schema["propertyNames"]["pattern"] = patterns.begin().key();
  schema.erase("patternProperties");
  schema["additionalProperties"] = std::move(values);
}

void clean_keywords(Json& schema, Strictness strictness) {
  if (member_or_null(schema, "not") == Json::object()) {
    schema = false;
    return;
  }
  if (is_tagged_union(schema)) {
    Json options = std::move(schema["oneOf"]);
    schema.erase("oneOf");
    schema["anyOf"] = std::move(options);
  }
  join_patterns(schema);
  join_key_limits(schema);
  for (const char* hint : {"contentSchema", "deprecated", "description", "discriminator"}) {
    schema.erase(hint);
  }
  const std::string* format = find_string(schema, "format");
  if (format != nullptr && std::ranges::count(known_formats, *format) == 0) schema.erase("format");
  if (member_or_null(schema, "propertyNames") == Json{{"type", "string"}}) {
    schema.erase("propertyNames");
  }
  // Taking repeats out must not leave too few.
  if (member_or_null(schema, "uniqueItems") == false || member_or_null(schema, "minItems") <= 1) {
    schema.erase("uniqueItems");
  }
  if (strictness == Strictness::lenient &&
      member_or_null(schema, "maxLength") > max_counted_length) {
    schema.erase("maxLength");
  }
}

}  // namespace

void for_each_schema(Json& schema, const std::function<void(Json&)>& visit) {
  if (schema.is_object()) visit(schema);
  if (!schema.is_object()) return;
  constexpr auto hold_one = std::to_array<std::string_view>(
      {"additionalItems", "additionalProperties", "items", "propertyNames"});
  constexpr auto hold_many =
      std::to_array<std::string_view>({"$defs", "allOf", "anyOf", "definitions", "items", "oneOf",
                                       "patternProperties", "prefixItems", "properties"});
  for (const auto& [keyword, value] : schema.items()) {
    if (value.is_object() && std::ranges::count(hold_one, keyword) > 0) {
      for_each_schema(value, visit);
    } else if (value.is_structured() && std::ranges::count(hold_many, keyword) > 0) {
      for (Json& inner : value)
        for_each_schema(inner, visit);
    }
  }
}

void clean_schema(Json& schema, Strictness strictness) {
  for_each_schema(schema, [&](Json& part) { clean_keywords(part, strictness); });
}

}  // namespace shardlm
