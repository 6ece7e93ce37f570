// A place in a request's JSON. Its errors carry its path as the field at fault.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json/json_file.h"
#include "formats/json/json_object.h"
#include "serve/chat/request.h"

namespace shardlm::serve {

// A view, which must not outlive the JSON. Null counts as absent. Each accessor throws chat::Error
// for a value of another type or out of range.
class Field {
 public:
  explicit Field(const Json& body) : value_(&body) {}

  explicit operator bool() const { return value_ != nullptr; }
  const Json* json() const { return value_; }

  // The member of an absent object is absent.
  Field operator[](std::string_view key) const;
  const Field& required() const;

  std::optional<bool> flag() const;
  std::optional<std::string> text() const;
  std::optional<std::string> one_of(std::initializer_list<std::string_view> words) const;
  std::optional<float> number(Limits<double> limits) const;
  // One too large for the type counts as the largest.
  std::optional<int64_t> integer(Limits<int64_t> limits) const;
  // These two are required.
  const Json& object() const;
  std::vector<int32_t> token_ids() const;
  std::vector<Field> items(size_t most) const;
  std::vector<std::pair<std::string, Field>> members(size_t most) const;

  // Throws chat::Error("PATH PROBLEM").
  [[noreturn]] void refuse(std::string_view problem,
                           chat::ErrorKind kind = chat::ErrorKind::invalid_value) const;

 private:
  Field(const Json& value, std::string path);

  void expect(bool holds, std::string_view type) const;

  const Json* value_;
  std::string path_;
};

}  // namespace shardlm::serve
