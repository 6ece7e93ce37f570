#include "serve/field.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace shardlm::serve {

Field::Field(const Json& value, std::string path)
    : value_(value.is_null() ? nullptr : &value), path_(std::move(path)) {}

Field Field::operator[](std::string_view key) const {
  std::string path = fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key);
  if (value_ != nullptr) {
    expect(value_->is_object(), "an object");
    const auto found = value_->find(key);
    if (found != value_->end()) return {*found, std::move(path)};
  }
  return {Json(), std::move(path)};
}

const Field& Field::required() const {
  if (value_ == nullptr) refuse("is missing", chat::ErrorKind::missing_field);
  return *this;
}

std::optional<bool> Field::flag() const {
  if (value_ == nullptr) return std::nullopt;
  expect(value_->is_boolean(), "true or false");
  return value_->get<bool>();
}

std::optional<std::string> Field::text() const {
  if (value_ == nullptr) return std::nullopt;
  expect(value_->is_string(), "a string");
  return value_->get<std::string>();
}

std::optional<std::string> Field::one_of(std::initializer_list<std::string_view> words) const {
  std::optional<std::string> word = text();
  if (word && std::ranges::count(words, *word) == 0) {
    refuse(fmt::format(R"(must be "{}")", fmt::join(words.begin(), words.end(), R"(" or ")")));
  }
  return word;
}

std::optional<float> Field::number(Limits<double> limits) const {
  if (value_ == nullptr) return std::nullopt;
  expect(value_->is_number(), "a number");
  const auto value = value_->get<double>();
  if (value < limits.least || value > limits.most) {
    refuse(fmt::format("is {}, but must be from {} to {}", value, limits.least, limits.most));
  }
  return static_cast<float>(value);
}

std::optional<int64_t> Field::integer(Limits<int64_t> limits) const {
  if (value_ == nullptr) return std::nullopt;
  constexpr int64_t largest = std::numeric_limits<int64_t>::max();
  expect(value_->is_number(), "an integer");
  const auto rough = value_->get<double>();
  expect(rough == std::floor(rough), "an integer");
  int64_t value = rough < 0 ? -largest : largest;
  if (std::abs(rough) < static_cast<double>(largest)) value = value_->get<int64_t>();
  if (value < limits.least) {
    refuse(fmt::format("is {}, but must be at least {}", value_->dump(), limits.least));
  }
  if (value > limits.most) {
    refuse(fmt::format("is {}, but must be at most {}", value_->dump(), limits.most));
  }
  return value;
}

const Json& Field::object() const {
  expect(required().value_->is_object(), "an object");
  return *value_;
}

std::vector<int32_t> Field::token_ids() const {
  constexpr std::string_view type = "a list of token ids";
  expect(required().value_->is_array(), type);
  std::vector<int32_t> ids;
  for (const Json& id : *value_) {
    expect(id.is_number_unsigned() && id.get<uint64_t>() <= std::numeric_limits<int32_t>::max(),
           type);
    ids.push_back(id.get<int32_t>());
  }
  return ids;
}

std::vector<Field> Field::items(size_t most) const {
  if (value_ == nullptr) return {};
  expect(value_->is_array(), "a list");
  if (value_->size() > most) refuse(fmt::format("has more than {} items, the limit", most));
  std::vector<Field> items;
  for (const Json& item : *value_) {
    items.push_back({item, fmt::format("{}[{}]", path_, items.size())});
  }
  return items;
}

std::vector<std::pair<std::string, Field>> Field::members(size_t most) const {
  if (value_ == nullptr) return {};
  expect(value_->is_object(), "an object");
  if (value_->size() > most) refuse(fmt::format("has more than {} keys, the limit", most));
  std::vector<std::pair<std::string, Field>> members;
  for (const auto& [key, member] : value_->items()) {
    members.emplace_back(key, Field(member, fmt::format("{}.{}", path_, printable(key))));
  }
  return members;
}

void Field::refuse(std::string_view problem, chat::ErrorKind kind) const {
  throw chat::Error(fmt::format("{} {}", path_.empty() ? "the request's body" : path_, problem),
                    kind, path_);
}

void Field::expect(bool holds, std::string_view type) const {
  if (!holds) refuse(fmt::format("must be {}", type), chat::ErrorKind::invalid_type);
}

}  // namespace shardlm::serve
