#include "train/deepspeed/section.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

// Just past the string that starts at `start`.
size_t end_of_string(std::string_view text, size_t start) {
  size_t at = start + 1;
  while (at < text.size() && text[at] != '"') {
    at += text[at] == '\\' ? 2 : 1;
  }
  return at + 1;
}

// Just past the comment that starts at `start`, or `start` if none does.
size_t end_of_comment(std::string_view text, size_t start) {
  const std::string_view rest = text.substr(start);
  if (rest.starts_with('#') || rest.starts_with("//")) {
    return std::min(text.find_first_of("\r\n", start), text.size());
  }
  const size_t close = rest.starts_with("/*") ? text.find("*/", start + 2) : std::string::npos;
  return close == std::string::npos ? start : close + 2;
}

// Comments and trailing commas become spaces, so that an error's line is still the file's.
std::string as_strict_json(std::string text) {
  size_t previous = 0;
  for (size_t at = 0; at < text.size();) {
    if (const size_t end = end_of_comment(text, at); end > at) {
      for (; at < end; ++at) {
        if (text[at] != '\n') text[at] = ' ';
      }
      continue;
    }
    const char letter = text[at];
    if ((letter == '}' || letter == ']') && text[previous] == ',') text[previous] = ' ';
    if (static_cast<unsigned char>(letter) > ' ') previous = at;
    at = letter == '"' ? end_of_string(text, at) : at + 1;
  }
  return text;
}

bool is_off(const Json& value) {
  if (value.is_object() && value.contains("enabled")) return value["enabled"] == false;
  return value == false || value == 0 || value.empty();
}

bool is_within(const Json& value, Limits<double> limits) {
  return value.is_number() && value.get<double>() >= limits.least &&
         value.get<double>() <= limits.most;
}

std::string expectation(std::string_view kind, Limits<double> limits) {
  return fmt::format(R"(must be {} from {:.15g} to {:.15g}, or "auto")", kind, limits.least,
                     limits.most);
}

}  // namespace

DeepSpeedSection::DeepSpeedSection(const DeepSpeedFile& file)
    : object_(std::make_shared<const Json>(
          parse_json(as_strict_json(file.text), file.name, DuplicateKeys::refuse))),
      file_(file.name) {
  if (!object_->is_object()) throw InputError("{} must hold a JSON object", file_);
}

bool DeepSpeedSection::has(std::string_view key) const {
  return find(key) != nullptr;
}

bool DeepSpeedSection::is_auto(std::string_view key) const {
  return has(key) && *find(key) == "auto";
}

DeepSpeedSection DeepSpeedSection::section(std::string_view key) {
  taken_.emplace(key);
  const Json* value = find(key);
  if (value != nullptr && !value->is_object()) refuse(key, "must be an object");
  DeepSpeedSection inner;
  inner.object_ = value != nullptr ? std::shared_ptr<const Json>(object_, value)
                                   : std::make_shared<const Json>(Json::object());
  inner.file_ = file_;
  inner.prefix_ = fmt::format("{}{}.", prefix_, key);
  return inner;
}

std::string DeepSpeedSection::text(std::string_view key) {
  const Json* value = take(key);
  if (value == nullptr || !value->is_string()) refuse(key, "must be a name");
  return value->get<std::string>();
}

std::optional<bool> DeepSpeedSection::boolean(std::string_view key) {
  const Json* value = take(key);
  if (value == nullptr) return std::nullopt;
  // DeepSpeed's validation lets quoted ones through, and published files have them.
  if (*value == true || *value == "true") return true;
  if (*value == false || *value == "false") return false;
  refuse(key, R"(must be true, false or "auto")");
}

std::optional<double> DeepSpeedSection::real(std::string_view key, Limits<double> limits) {
  const Json* value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!is_within(*value, limits)) refuse(key, expectation("a number", limits));
  return value->get<double>();
}

std::optional<int64_t> DeepSpeedSection::integer(std::string_view key, Limits<double> limits) {
  const Json* value = take(key);
  if (value == nullptr) return std::nullopt;
  if (!is_within(*value, limits) || std::fmod(value->get<double>(), 1) != 0) {
    refuse(key, expectation("a whole number", limits));
  }
  return value->get<int64_t>();
}

std::optional<std::vector<double>> DeepSpeedSection::reals(std::string_view key,
                                                           Limits<double> limits) {
  const Json* value = take(key);
  if (value == nullptr) return std::nullopt;
  const auto is_allowed = [&](const Json& item) { return is_within(item, limits); };
  if (!value->is_array() || !std::ranges::all_of(*value, is_allowed)) {
    refuse(key, expectation("a list of numbers", limits));
  }
  return value->get<std::vector<double>>();
}

void DeepSpeedSection::skip(Keys keys, std::vector<std::string>& names) {
  for (const std::string_view key : keys) {
    taken_.emplace(key);
    if (has(key)) names.push_back(fmt::format("{}{}", prefix_, key));
  }
}

void DeepSpeedSection::require_off(Keys keys) {
  for (const std::string_view key : keys) {
    const Json* value = take(key);
    if (value != nullptr && !is_off(*value)) {
      refuse(key, "that would change the result, and is not implemented. Remove it");
    }
  }
}

void DeepSpeedSection::finish() const {
  for (const auto& [key, value] : object_->items()) {
    const bool is_remark = key.starts_with('_') || key == "comment";
    if (taken_.contains(key) || value.is_null() || is_remark) continue;
    throw InputError(
        "{}: {}{} is not a key that shardlm implements, and could change the result. Check its "
        "spelling, or remove it",
        file_, prefix_, printable(key));
  }
}

void DeepSpeedSection::refuse(std::string_view key, std::string_view reason) const {
  throw InputError("{}: {}{} is {}, but {}", file_, prefix_, key,
                   has(key) ? printable(find(key)->dump()) : "missing", reason);
}

const Json* DeepSpeedSection::find(std::string_view key) const {
  return find_member(*object_, key);
}

const Json* DeepSpeedSection::take(std::string_view key) {
  taken_.emplace(key);
  return is_auto(key) ? nullptr : find(key);
}

}  // namespace shardlm
