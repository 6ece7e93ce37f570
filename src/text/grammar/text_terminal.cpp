#include "text/grammar/text_terminal.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>

#include "formats/json/json_member.h"
#include "text/grammar/pattern_terminal.h"

namespace shardlm {
namespace {

constexpr uint64_t max_repeats = 10'000;

std::optional<std::string> format_terminal(std::string_view name) {
  const std::string date =
      "/[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|"
      "(0[13578]|1[02])-31)|[0-9]{2}(0[48]|[2468][048]|[13579][26])-02-29/";
  const std::string time =
      R"(/([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])/)";
  const std::string host = R"(/[A-Za-z0-9]+((\.|-+)[A-Za-z0-9]+)*/)";
  const std::string octet = "/25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9]/";
  const std::map<std::string_view, std::string> terminals{
      {"date", date},
      {"date-time", date + R"( "T" )" + time},
      {"duration",
       "/P([0-9]+W|([0-9]+Y)?([0-9]+M)?([0-9]+D)?(T([0-9]+H)?([0-9]+M)?([0-9]+S)?)?)/"
       " & ~/.*[PT]/"},
      {"email", R"(/[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@/ )" + host},
      {"hostname", host},
      {"ipv4", fmt::format(R"({0} "." {0} "." {0} "." {0})", octet)},
      {"time", time},
      {"uri", R"(/[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:\/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+/)"},
      {"uuid", "/[0-9A-Fa-f]{8}(-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}/"}};
  const auto found = terminals.find(name);
  return found == terminals.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::optional<std::string> repeats(const Json& schema, const char* least_key, const char* most_key,
                                   uint64_t fewer) {
  const Json least = schema.value(least_key, Json(0U));
  const Json most = schema.value(most_key, Json(max_repeats));
  if (!least.is_number_unsigned() || !most.is_number_unsigned() || least > most ||
      most > max_repeats || most < fewer) {
    return std::nullopt;
  }
  return fmt::format("{{{},{}}}", std::max(least.get<uint64_t>(), fewer) - fewer,
                     schema.contains(most_key) ? std::to_string(most.get<uint64_t>() - fewer) : "");
}

std::optional<std::string> text_terminal(const Json& schema) {
  const std::optional<std::string> lengths = repeats(schema, "minLength", "maxLength", 0);
  if (!lengths) return std::nullopt;
  std::string terminal = fmt::format("/(?s:.{})/", *lengths);
  if (!schema.contains("pattern")) return terminal;
  const std::string* pattern = find_string(schema, "pattern");
  const auto matched = pattern != nullptr ? pattern_terminal(*pattern) : std::nullopt;
  if (!matched) return std::nullopt;
  return fmt::format("({} & {})", *matched, terminal);
}

std::optional<std::string> unescaped_text_terminal(const Json& schema) {
  std::optional<std::string> terminal = text_terminal(schema);
  const std::string* name = find_string(schema, "format");
  if (!terminal || name == nullptr || schema.contains("pattern")) return terminal;
  const std::optional<std::string> format = format_terminal(*name);
  if (!format) return std::nullopt;
  return fmt::format("{} & ({})", *terminal, *format);
}

}  // namespace shardlm
