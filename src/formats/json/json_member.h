// Looks into JSON of unknown shape. A member counts as absent if it is null, or if what should hold
// it is not an object.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "formats/json/json_file.h"

namespace shardlm {

inline const Json* find_member(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

inline const Json& member_or_null(const Json& object, std::string_view key) {
  static const Json absent;
  const Json* found = find_member(object, key);
  return found == nullptr ? absent : *found;
}

// A member of another type counts as absent too.
inline const std::string* find_string(const Json& object, std::string_view key) {
  return member_or_null(object, key).get_ptr<const std::string*>();
}

}  // namespace shardlm
