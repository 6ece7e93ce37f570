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
  // For null and the booleans, as Python spells them too.
  std::set<std::string> words;
  // The schemas that name its types, once references and choices have been followed.
  std::vector<const nlohmann::ordered_json*> options;

  bool only_text() const { return types.size() == (types.contains("string") ? 1 : 0); }
};

// `root` is what references point into. Whatever is not understood lets every kind through.
ValueKinds value_kinds(const nlohmann::ordered_json& schema, const nlohmann::ordered_json& root);

// The schema itself, or the one that it only refers to, as pydantic's does for a recursive model.
const nlohmann::ordered_json& object_schema(const nlohmann::ordered_json& root);

// The schema of an object's property, or null if it has none for that property.
const nlohmann::ordered_json* property_schema(const nlohmann::ordered_json& root,
                                              const std::string& name);

// The schema that a "$ref" of the form "#/a/b" points to, or null.
const nlohmann::ordered_json* referenced_schema(const nlohmann::ordered_json& schema,
                                                const nlohmann::ordered_json& root);

}  // namespace shardlm
