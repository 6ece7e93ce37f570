#include "formats/hub/name.h"

#include <algorithm>

namespace shardlm {
namespace {

constexpr size_t longest_id_part = 96;
constexpr size_t longest_file_name = 200;

bool is_word_letter(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
         (letter >= '0' && letter <= '9') || letter == '_';
}

bool is_id_part(std::string_view part) {
  const auto is_allowed = [](char letter) {
    return is_word_letter(letter) || letter == '-' || letter == '.';
  };
  return !part.empty() && part.size() <= longest_id_part && is_word_letter(part.front()) &&
         is_word_letter(part.back()) && std::ranges::all_of(part, is_allowed) &&
         part.find("--") == std::string_view::npos && part.find("..") == std::string_view::npos;
}

bool is_id(std::string_view id) {
  const size_t slash = id.find('/');
  return is_id_part(id.substr(0, slash)) &&
         (slash == std::string_view::npos || is_id_part(id.substr(slash + 1)));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace

std::optional<HubName> HubName::parse(std::string_view text) {
  const size_t at = text.find('@');
  HubName name{.id = std::string(text.substr(0, at))};
  if (at != std::string_view::npos) name.revision = text.substr(at + 1);
  if (!is_id(name.id) || !is_inner_path(name.revision)) return std::nullopt;
  return name;
}

bool is_inner_path(std::string_view name) {
  const std::string enclosed = "/" + std::string(name) + "/";
  const auto is_control = [](unsigned char letter) { return letter < ' '; };
  const auto is_within = [&](const char* part) { return enclosed.find(part) != std::string::npos; };
  return name.size() <= longest_file_name && std::ranges::none_of(name, is_control) &&
         !is_within("//") && !is_within("/./") && !is_within("/../");
}

bool is_commit_hash(std::string_view text) {
  return is_hex(text, 40);
}

bool is_sha256(std::string_view text) {
  return is_hex(text, 64);
}

}  // namespace shardlm
