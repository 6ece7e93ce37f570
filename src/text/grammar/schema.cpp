#include "text/grammar/schema.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <ranges>
#include <string_view>

#include "formats/json/json_file.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

// References may form cycles.
constexpr size_t max_alternatives = 1000;

const Json* child(const Json& parent, const std::string& name) {
  if (parent.is_array()) {
    size_t index = parent.size();
    const char* const end = name.data() + name.size();
    const bool is_number = std::from_chars(name.data(), end, index).ptr == end;
    return is_number && index < parent.size() ? &parent[index] : nullptr;
  }
  const auto found = parent.find(name);
  return found == parent.end() ? nullptr : &*found;
}

// A list's items, or the one value that is no list.
std::vector<const Json*> each_of(const Json& value) {
  if (!value.is_array()) return {&value};
  std::vector<const Json*> items;
  for (const Json& item : value)
    items.push_back(&item);
  return items;
}

void add_words(const Json& value, ValueKinds& kinds) {
  if (value.is_null()) kinds.words.insert("None");
  if (value.is_boolean()) kinds.words.insert(value == true ? "True" : "False");
}

// Returns whether the schema names its values or their types.
bool add_own_kinds(const Json& schema, ValueKinds& kinds) {
  if (schema.contains("const") || schema.contains("enum")) {
    const auto values =
        schema.contains("const") ? std::vector{&schema["const"]} : each_of(schema["enum"]);
    for (const Json* value : values) {
      if (value->is_string()) {
        kinds.texts.push_back(*value);
      } else {
        kinds.types.insert(value->type_name());
        add_words(*value, kinds);
      }
    }
    return true;
  }
  if (!schema.contains("type")) return false;
  for (const Json* type : each_of(schema["type"])) {
    if (type->is_string()) kinds.types.insert(*type == "integer" ? "number" : *type);
    if (*type == "null") add_words(nullptr, kinds);
    if (*type == "boolean") kinds.words.insert({"True", "False"});
  }
  kinds.options.push_back(&schema);
  return true;
}

}  // namespace

const Json* referenced_schema(const Json& schema, const Json& root) {
  const auto reference = schema.find("$ref");
  if (reference == schema.end() || !reference->is_string()) return nullptr;
  const std::string_view path = reference->get_ref<const std::string&>();
  if (path == "#" || path == "#/") return &root;
  if (!path.starts_with("#/")) return nullptr;
  const Json* found = &root;
  for (const auto name : std::views::split(path.substr(2), '/')) {
    found = child(*found, std::string(name.begin(), name.end()));
    if (found == nullptr) break;
  }
  return found;
}

const Json& object_schema(const Json& root) {
  const Json* target = root.contains("properties") ? nullptr : referenced_schema(root, root);
  return *(target != nullptr ? target : &root);
}

const Json* property_schema(const Json& root, const std::string& name) {
  const Json& object = object_schema(root);
  const Json* named = find_member(member_or_null(object, "properties"), name);
  return named != nullptr ? named : find_member(object, "additionalProperties");
}

ValueKinds value_kinds(const Json& schema, const Json& root) {
  ValueKinds kinds;
  std::vector<const Json*> alternatives{&schema};
  for (size_t index = 0; index < alternatives.size(); ++index) {
    const Json& alternative = *alternatives[index];
    if (add_own_kinds(alternative, kinds)) continue;
    const size_t known = alternatives.size();
    if (const Json* target = referenced_schema(alternative, root)) alternatives.push_back(target);
    for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
      if (!alternative.contains(keyword)) continue;
      std::ranges::copy(each_of(alternative[keyword]), std::back_inserter(alternatives));
    }
    if (alternatives.size() == known || alternatives.size() > max_alternatives) {
      kinds.types = {"null", "boolean", "number", "string", "array", "object"};
      kinds.options.clear();
      break;
    }
  }
  return kinds;
}

}  // namespace shardlm
