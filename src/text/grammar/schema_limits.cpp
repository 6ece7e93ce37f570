#include "text/grammar/schema_limits.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "text/grammar/schema.h"

namespace shardlm {
namespace {

constexpr double endless = std::numeric_limits<double>::infinity();
constexpr double bytes_per_part = 64;
constexpr int max_depth = 2 * max_json_depth;

// Which of a schema's references are replaced by copies.
enum class Copies : uint8_t { none, outermost, all };

double literal_size(const Json& value) {
  if (value.is_string()) return 1 + (value.get_ref<const std::string&>().size() / bytes_per_part);
  double size = 1;
  if (!value.is_structured()) return size;
  for (const auto& [key, item] : value.items()) {
    size += (key.size() / bytes_per_part) + literal_size(item);
  }
  return size;
}

template <class... Keywords>
int count_of(const Json& schema, Keywords... keywords) {
  return (static_cast<int>(schema.contains(keywords)) + ...);
}

// How many copies meeting this schema's own keywords takes.
Copies copies_within(const Json& schema) {
  int wholes = count_of(schema, "const", "enum", "anyOf", "oneOf", "$ref", "patternProperties");
  if (schema.contains("allOf")) wholes += static_cast<int>(schema["allOf"].size());
  const int children = count_of(schema, "properties", "additionalProperties", "items",
                                "prefixItems", "additionalItems", "required");
  if (wholes + std::min(children, 1) > 1) return Copies::all;
  // llguidance passes over these alone. It meets even a keyword that it does not know.
  const int annotations =
      count_of(schema, "$anchor", "$comment", "$defs", "$id", "$schema", "contentEncoding",
               "contentMediaType", "default", "definitions", "description", "examples", "id",
               "readOnly", "title", "writeOnly", "x-guidance");
  return wholes == 1 && std::ssize(schema) > 1 + annotations ? Copies::outermost : Copies::none;
}

class Estimate {
 public:
  explicit Estimate(const Json& root) : root_(root) {}

  // Each definition that is only referred to is read once.
  double total() {
    double sum = 0;
    refer_to(root_);
    while (!unread_.empty()) {
      const Json* definition = unread_.back();
      unread_.pop_back();
      sum += size(*definition, Copies::none, 0);
    }
    return sum;
  }

 private:
  void refer_to(const Json& definition) {
    if (referred_.insert(&definition).second) unread_.push_back(&definition);
  }

  double size(const Json& schema, Copies copies, int depth) {
    if (!schema.is_object()) return 1;
    if (depth > max_depth) return endless;
    // Meeting a schema again before its size is known shows a cycle.
    const auto [known, is_new] = sizes_.try_emplace({&schema, copies}, endless);
    if (is_new) known->second = product(schema, std::max(copies, copies_within(schema)), depth + 1);
    return known->second;
  }

  // Of a list or an object of schemas.
  double sum(const Json& schemas, Copies copies, int depth) {
    double result = 0;
    for (const auto& [key, schema] : schemas.items()) {
      result += (key.size() / bytes_per_part) + size(schema, copies, depth);
    }
    return std::max(result, 1.0);
  }

  double product(const Json& schema, Copies copies, int depth) {
    const Copies inner = copies == Copies::all ? copies : Copies::none;
    double own = 1;
    double factor = 1;
    for (const auto& [key, value] : schema.items()) {
      if (key == "properties" || key == "prefixItems" || (key == "items" && value.is_array())) {
        own += sum(value, inner, depth);
      } else if (key == "items" || key == "additionalItems" || key == "additionalProperties") {
        own += size(value, inner, depth);
      } else if (key == "required" || key == "pattern") {
        own += literal_size(value);
      } else if (key == "patternProperties") {
        factor *= sum(value, inner, depth);
      } else {
        factor *= factor_of(key, value, copies, depth);
      }
    }
    if (schema.contains("$ref")) {
      const Json* target = referenced_schema(schema, root_);
      // What cannot be found cannot be measured, however llguidance would read its path.
      if (target == nullptr) {
        throw InputError("the JSON schema cannot be enforced: its $ref {:.100} is no part of it",
                         schema["$ref"].dump());
      }
      refer_to(*target);
      if (copies != Copies::none) factor *= size(*target, copies, depth);
    }
    return own * factor;
  }

  double factor_of(const std::string& keyword, const Json& value, Copies copies, int depth) {
    if (keyword == "const" || keyword == "enum") return literal_size(value);
    if (!value.is_array()) return 1;
    if (keyword == "anyOf") return sum(value, copies, depth);
    if (keyword == "oneOf") {
      // Its options are compared in pairs.
      const double options = sum(value, copies, depth);
      return options * (1 + (options / 1000));
    }
    double factor = 1;
    if (keyword == "allOf") {
      for (const Json& part : value)
        factor *= size(part, copies, depth);
    } else if (keyword == "type") {
      // The schema is read again for a type that is named again.
      factor += value.size() - std::set<Json>(value.begin(), value.end()).size();
    }
    return factor;
  }

  const Json& root_;
  std::map<std::pair<const Json*, Copies>, double> sizes_;
  std::set<const Json*> referred_;
  std::vector<const Json*> unread_;
};

constexpr double first_inexact_integer = 0x1p53;
// The last double below 2^63.
constexpr double widest_bound = 0x1p63 - 1024;

[[noreturn]] void refuse(const Json& number) {
  throw InputError("the JSON schema cannot be enforced: its number {} is too large", number.dump());
}

void check_constants(const Json& value) {
  if (value.is_number() && std::abs(value.get<double>()) >= first_inexact_integer) refuse(value);
  if (!value.is_structured()) return;
  for (const Json& item : value) {
    check_constants(item);
  }
}

// `widest` has the sign of the side that the bound closes.
void limit_bound(Json& bound, double widest) {
  const double share = bound.get<double>() / widest;
  if (share < -1) refuse(bound);
  if (share > 1) bound = widest;
}

}  // namespace

double expanded_schema_size(const Json& root) {
  return Estimate(root).total();
}

// It goes everywhere, as a $ref may.
void limit_numbers(Json& schema) {
  if (!schema.is_structured()) return;
  for (const auto& [key, value] : schema.items()) {
    if (key == "const" || key == "enum") {
      check_constants(value);
    } else if (!value.is_number()) {
      limit_numbers(value);
    } else if (key == "minimum" || key == "exclusiveMinimum") {
      limit_bound(value, -widest_bound);
    } else if (key == "maximum" || key == "exclusiveMaximum") {
      limit_bound(value, widest_bound);
    }
  }
}

}  // namespace shardlm
