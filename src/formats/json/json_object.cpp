#include "formats/json/json_object.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <type_traits>

#include "base/error.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

bool is_integer(const Json& value) {
  if (!value.is_number_unsigned()) return value.is_number_integer();
  return value.get<uint64_t>() <= uint64_t{std::numeric_limits<int64_t>::max()};
}

bool is_string(const Json& value) {
  return value.is_string();
}

// What `value` should have been, if it is not a T.
template <class T>
std::string_view mismatch(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    return value.is_boolean() ? "" : "true or false";
  } else if constexpr (std::is_same_v<T, int64_t>) {
    return is_integer(value) ? "" : "a 64-bit integer";
  } else if constexpr (std::is_same_v<T, double>) {
    return value.is_number() ? "" : "a number";
  } else if constexpr (std::is_same_v<T, std::string>) {
    return value.is_string() ? "" : "a string";
  } else if constexpr (std::is_same_v<T, JsonObject>) {
    return value.is_object() ? "" : "an object";
  } else if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
    return value.is_array() && std::ranges::all_of(value, is_integer) ? "" : "a list of integers";
  } else if constexpr (std::is_same_v<T, std::vector<double>>) {
    const auto is_number = [](const Json& item) { return item.is_number(); };
    return value.is_array() && std::ranges::all_of(value, is_number) ? "" : "a list of numbers";
  } else {
    return value.is_array() && std::ranges::all_of(value, is_string) ? "" : "a list of strings";
  }
}

}  // namespace

std::string printable(std::string_view text) {
  constexpr size_t most_bytes = 120;
  std::string shown;
  for (const char character : text) {
    const auto byte = static_cast<unsigned char>(character);
    const bool starts_character = (byte & 0xC0U) != 0x80U;
    if (shown.size() >= most_bytes && starts_character) return shown + "...";
    if (byte < 0x20 || byte == 0x7F) {
      shown += fmt::format("\\x{:02x}", byte);
    } else {
      shown += character;
    }
  }
  return shown;
}

JsonObject JsonObject::read(const std::filesystem::path& path) {
  return parse(read_text_file(path), path.string());
}

JsonObject JsonObject::parse(std::string_view text, std::string_view where,
                             DuplicateKeys duplicates) {
  auto value = std::make_shared<const Json>(parse_json(text, where, duplicates));
  if (!value->is_object()) {
    throw InputError("{}: holds a JSON {}, where an object is needed", where, value->type_name());
  }
  return {std::move(value), fmt::format("{}: ", where)};
}

JsonObject JsonObject::noting(std::set<std::string>& asked) const {
  JsonObject copy = *this;
  copy.asked_ = &asked;
  return copy;
}

const Json* JsonObject::member(std::string_view key) const {
  if (asked_ != nullptr) asked_->emplace(key);
  return find_member(*value_, key);
}

bool JsonObject::is_set(std::string_view key) const {
  const Json* value = member(key);
  if (value == nullptr) return false;
  if (value->is_boolean()) return value->get<bool>();
  if (value->is_number()) return value->get<double>() != 0;
  if (value->is_string()) return !value->get_ref<const std::string&>().empty();
  return !value->empty();
}

bool JsonObject::is_null(std::string_view key) const {
  return value_->contains(key) && !has(key);
}

bool JsonObject::is_list(std::string_view key) const {
  const Json* value = member(key);
  return value != nullptr && value->is_array();
}

void JsonObject::fail(std::string_view key, std::string_view problem) const {
  throw InputError("{}{} {}", prefix_, printable(key), problem);
}

void JsonObject::refuse(std::string_view key, std::string_view reason) const {
  const Json* value = member(key);
  const std::string shown = value == nullptr ? "not set" : printable(value->dump());
  fail(key, fmt::format("is {}, but {}", shown, reason));
}

template <class T>
T JsonObject::convert(std::string_view key, const Json& value) const {
  const std::string_view needed = mismatch<T>(value);
  if (!needed.empty()) refuse(key, fmt::format("must be {}", needed));
  if constexpr (std::is_same_v<T, JsonObject>) {
    return {std::shared_ptr<const Json>(value_, &value), prefix_ + printable(key) + "."};
  } else {
    return value.get<T>();
  }
}

template <class T>
T JsonObject::get(std::string_view key, Limits<T> limits) const {
  const T value = get<T>(key);
  if (value < limits.least || value > limits.most) {
    refuse(key, fmt::format("must be from {} to {}", limits.least, limits.most));
  }
  return value;
}

std::vector<std::string> JsonObject::keys() const {
  std::vector<std::string> names;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    if (!value.is_null()) names.push_back(key);
  }
  return names;
}

template <class T>
std::vector<std::pair<std::string, T>> JsonObject::members() const {
  std::vector<std::pair<std::string, T>> converted;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    if (!value.is_null()) converted.emplace_back(key, convert<T>(key, value));
  }
  return converted;
}

template bool JsonObject::convert(std::string_view, const Json&) const;
template int64_t JsonObject::convert(std::string_view, const Json&) const;
template double JsonObject::convert(std::string_view, const Json&) const;
template std::string JsonObject::convert(std::string_view, const Json&) const;
template JsonObject JsonObject::convert(std::string_view, const Json&) const;
template std::vector<int64_t> JsonObject::convert(std::string_view, const Json&) const;
template std::vector<double> JsonObject::convert(std::string_view, const Json&) const;
template std::vector<std::string> JsonObject::convert(std::string_view, const Json&) const;
template int64_t JsonObject::get(std::string_view, Limits<int64_t>) const;
template double JsonObject::get(std::string_view, Limits<double>) const;
template std::vector<std::pair<std::string, std::string>> JsonObject::members() const;
template std::vector<std::pair<std::string, JsonObject>> JsonObject::members() const;

}  // namespace shardlm
