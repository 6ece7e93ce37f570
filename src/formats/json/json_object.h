// Typed access to a JSON object's members, with errors that name the file and the key. Its users
// need not include the JSON library.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "formats/json/json_file.h"

namespace shardlm {

// Both ends are allowed.
template <class T>
struct Limits {
  T least;
  T most;
};

// T is bool, int64_t, double, std::string, JsonObject, or a vector of numbers or strings.
// A member that is null counts as absent; one of another type is an InputError.
class JsonObject {
 public:
  static JsonObject read(const std::filesystem::path& path);
  static JsonObject parse(std::string_view text, std::string_view where,
                          DuplicateKeys duplicates = DuplicateKeys::last_wins);

  // A copy that enters in `asked` each key that it is asked about.
  JsonObject noting(std::set<std::string>& asked) const;

  bool has(std::string_view key) const { return member(key) != nullptr; }
  // Present, and not false, 0 or empty.
  bool is_set(std::string_view key) const;
  // Written out as null, which for a few keys differs from leaving them out.
  bool is_null(std::string_view key) const;
  bool is_list(std::string_view key) const;

  template <class T>
  std::optional<T> find(std::string_view key) const {
    const Json* value = member(key);
    if (value == nullptr) return std::nullopt;
    return convert<T>(key, *value);
  }

  template <class T>
  std::optional<T> find(std::string_view key, Limits<T> limits) const {
    if (!has(key)) return std::nullopt;
    return get(key, limits);
  }

  template <class T>
  T get(std::string_view key) const {
    const Json* value = member(key);
    if (value == nullptr) fail(key, "is missing");
    return convert<T>(key, *value);
  }

  template <class T>
  T get(std::string_view key, Limits<T> limits) const;

  std::vector<std::string> keys() const;
  // Every member in order, in linear time. T is std::string or JsonObject.
  template <class T>
  std::vector<std::pair<std::string, T>> members() const;

  // Throws InputError("FILE: KEY PROBLEM").
  [[noreturn]] void fail(std::string_view key, std::string_view problem) const;
  // Throws InputError("FILE: KEY is VALUE, but REASON").
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

 private:
  JsonObject(std::shared_ptr<const Json> value, std::string prefix)
      : value_(std::move(value)), prefix_(std::move(prefix)) {}

  const Json* member(std::string_view key) const;

  template <class T>
  T convert(std::string_view key, const Json& value) const;

  // Shares ownership of the whole document.
  std::shared_ptr<const Json> value_;
  // What comes before a key in a message: "config.json: rope_parameters."
  std::string prefix_;
  std::set<std::string>* asked_ = nullptr;
};

// Text from a file, made fit for a one-line message: short, and with control characters escaped.
std::string printable(std::string_view text);

}  // namespace shardlm
