// The little that has to be known of a JSON schema outside llguidance.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <vector>

namespace shardlm {

// The kinds of value that a schema lets through.
struct ValueKinds {
  // JSON Schema's names, with "number" for "integer" too. Without "string" if only `texts` may be.
  std::set<std::string> types;
  std::vector<std::string> texts;
  // Whether a pattern, a format or a length limits its strings.
  bool limits_text = false;

  bool only_text() const { return types.size() == (types.contains("string") ? 1 : 0); }
};

// `root` is what references point into. Whatever is not understood lets every kind through.
ValueKinds value_kinds(const nlohmann::ordered_json& schema, const nlohmann::ordered_json& root);

// The schema of an object's property, or null if it does not name that property.
const nlohmann::ordered_json* property_schema(const nlohmann::ordered_json& root,
                                              const std::string& name);

// The schema that a "$ref" of the form "#/a/b" points to, or null.
const nlohmann::ordered_json* referenced_schema(const nlohmann::ordered_json& schema,
                                                const nlohmann::ordered_json& root);

// The name of a value's type, as in ValueKinds.
std::string type_of(const nlohmann::ordered_json& value);

}  // namespace shardlm
