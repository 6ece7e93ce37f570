#include "text/grammar/unique_items.h"

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "formats/json/json_member.h"
#include "text/grammar/schema.h"

namespace shardlm {
namespace {

class RepeatRemover {
 public:
  explicit RepeatRemover(const Json& root) : root_(root) {}

  void visit(Json& value, const Json& schema, int depth = 0) {
    // References may form cycles.
    if (!value.is_structured() || !schema.is_object() || depth > 4 * max_json_depth) return;
    if (--visits_left_ < 0) return;
    for (const Json* part : parts_for(value, schema))
      visit(value, *part, depth + 1);
    size_t index = 0;
    for (const auto& [key, item] : value.items()) {
      visit(item, value.is_array() ? item_schema(schema, index++) : member_schema(schema, key),
            depth + 1);
    }
    if (value.is_array() && member_or_null(schema, "uniqueItems") == true) remove_repeats(value);
  }

  bool has_removed() const { return has_removed_; }

 private:
  static const Json& item_schema(const Json& schema, size_t index) {
    const Json& first = member_or_null(schema, "prefixItems");
    return first.is_array() && index < first.size() ? first[index]
                                                    : member_or_null(schema, "items");
  }

  static const Json& member_schema(const Json& schema, const std::string& key) {
    const Json* named = find_member(member_or_null(schema, "properties"), key);
    return named != nullptr ? *named : member_or_null(schema, "additionalProperties");
  }

  // By its type, and by the tags that tell a union's objects apart.
  bool may_fit(const Json& value, const Json& option) const {
    if (!value_kinds(option, root_).types.contains(value.type_name())) return false;
    if (!value.is_object()) return true;
    const Json* target = referenced_schema(option, root_);
    for (const auto& [key, member] : value.items()) {
      const Json& schema = member_schema(target != nullptr ? *target : option, key);
      const Json* tag = find_member(schema, "const");
      if (schema == false || (tag != nullptr && *tag != member)) return false;
    }
    return true;
  }

  // The other schemas that the value is sure to be under.
  std::vector<const Json*> parts_for(const Json& value, const Json& schema) const {
    std::vector<const Json*> parts;
    if (const Json* target = referenced_schema(schema, root_)) parts.push_back(target);
    for (const Json& part : member_or_null(schema, "allOf"))
      parts.push_back(&part);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      const size_t known = parts.size();
      for (const Json& option : member_or_null(schema, keyword)) {
        if (may_fit(value, option)) parts.push_back(&option);
      }
      if (parts.size() > known + 1) parts.resize(known);
    }
    return parts;
  }

  void remove_repeats(Json& list) {
    // This kind of JSON compares objects whatever the order of their keys.
    std::set<nlohmann::json> seen;
    Json kept = Json::array();
    for (Json& item : list) {
      if (seen.insert(nlohmann::json(item)).second) kept.push_back(std::move(item));
    }
    has_removed_ = has_removed_ || kept.size() < list.size();
    list = std::move(kept);
  }

  const Json& root_;
  int64_t visits_left_ = 100'000;
  bool has_removed_ = false;
};

}  // namespace

bool may_ask_for_sets(std::string_view schema) {
  return schema.find("\"uniqueItems\"") != std::string_view::npos;
}

std::string without_repeats(std::string json, std::string_view schema) {
  Json value;
  try {
    value = parse_json(json, "the reply");
  } catch (const InputError&) {
    return json;
  }
  const Json root = parse_json(schema, "the schema");
  RepeatRemover remover(root);
  remover.visit(value, root);
  if (remover.has_removed()) json = value.dump();
  return json;
}

}  // namespace shardlm
