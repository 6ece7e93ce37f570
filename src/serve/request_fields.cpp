#include "serve/request_fields.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace shardlm::serve {
namespace {

constexpr size_t max_stop_strings = 64;
constexpr size_t max_stop_bytes = 1024;
constexpr size_t max_salt_bytes = 1024;
// OpenAI's and Anthropic's, for a model that asks for none.
constexpr float default_temperature = 1;

std::optional<uint64_t> read_seed(const Field& seed) {
  if (seed && seed.json()->is_number_integer()) return seed.json()->get<uint64_t>();
  return seed.integer({-unbounded, unbounded});
}

std::string read_cache_salt(const Field& field) {
  std::string salt = field.text().value_or("");
  // An empty one is a secret that was not filled in, and would keep nothing apart.
  if (field && (salt.empty() || salt.size() > max_salt_bytes)) {
    field.refuse(fmt::format("must have 1 to {} bytes, or be left out", max_salt_bytes));
  }
  return salt;
}

}  // namespace

std::shared_ptr<const Json> read_body(std::string_view bytes) {
  return std::make_shared<const Json>(parse_json(bytes, "the request's body"));
}

std::string read_model(const Field& body) {
  return body["model"].text().value_or("");
}

std::vector<Field> one_or_more(const Field& field, size_t most) {
  return field && !field.json()->is_array() ? std::vector{field} : field.items(most);
}

std::vector<std::string> read_stop_strings(const Field& stop) {
  std::vector<std::string> strings;
  for (const Field& item : one_or_more(stop, max_stop_strings)) {
    std::string text = item.text().value_or("");
    if (text.size() > max_stop_bytes) {
      item.refuse(fmt::format("is longer than {} bytes, the limit", max_stop_bytes));
    }
    // Front ends send an empty box as an empty string.
    if (!text.empty()) strings.push_back(std::move(text));
  }
  return strings;
}

std::vector<chat::Prompt> read_prompts(const Field& field, size_t most) {
  const Json& json = *field.required().json();
  if (json.is_array() && json.empty()) field.refuse("is an empty list");
  if (json.is_array() && json.front().is_number()) return {field.token_ids()};
  std::vector<chat::Prompt> prompts;
  for (const Field& item : one_or_more(field, most)) {
    if (item.required().json()->is_array()) {
      prompts.emplace_back(item.token_ids());
    } else {
      prompts.emplace_back(*item.text());
    }
  }
  return prompts;
}

chat::ReplyOptions read_common_options(const Field& body) {
  chat::ReplyOptions options{.default_temperature = default_temperature};
  options.temperature = body["temperature"].number({0, 2});
  // vLLM's clients turn it off with -1.
  if (const auto top_k = body["top_k"].integer({-1, unbounded})) {
    options.top_k = std::max<int64_t>(*top_k, 0);
  }
  options.top_p = body["top_p"].number({0, 1});
  options.min_p = body["min_p"].number({0, 1});
  options.seed = read_seed(body["seed"]);
  options.cache_salt = read_cache_salt(body["cache_salt"]);
  return options;
}

}  // namespace shardlm::serve
