#include "text/grammar/lark_rules.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "text/grammar/grammar.h"

namespace shardlm {
namespace {

// llguidance numbers its symbols in 16 bits, and a part may take several.
constexpr double max_expanded_size = 30'000;
constexpr size_t max_rule_bytes = 8 * max_schema_bytes;

constexpr std::string_view common_terminals = R"(
TEXT: /(?s:.*)/
SPACES: /[ \t\r\n]*/
)";

}  // namespace

std::string LarkRules::new_name() {
  return fmt::format("rule_{}", count_++);
}

void LarkRules::define(std::string_view head, std::string_view body) {
  rules_ += fmt::format("{} : {}\n", head, body);
  if (rules_.size() > max_rule_bytes) throw InputError("the JSON schemas are too large to enforce");
}

std::string LarkRules::add(std::string_view body) {
  std::string name = new_name();
  define(name, body);
  return name;
}

std::string LarkRules::add_lazy(std::string_view terminal) {
  std::string name = new_name();
  define(name + "[lazy]", terminal);
  return name;
}

std::string LarkRules::add_terminal(std::string_view body) {
  std::string name = fmt::format("TERMINAL_{}", count_++);
  define(name, body);
  return name;
}

void LarkRules::count_expansion(double size) {
  if (expanded_size_ + size > max_expanded_size) {
    throw InputError(
        "the JSON schema is too complex to enforce; use fewer allOf and oneOf, and no other "
        "keywords beside a $ref or an anyOf");
  }
  expanded_size_ += size;
}

bool LarkRules::compiles(std::string_view body) const {
  if (!probe_) return true;
  const std::string_view head = body.starts_with("%json") ? "start" : "start: PART\nPART";
  return probe_(fmt::format("{}: {}{}", head, body, common_terminals));
}

std::string LarkRules::text() const {
  return rules_ + std::string(common_terminals);
}

// Lark's strings are JSON's, but may not hold a raw DEL.
std::string lark_literal(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/true);
}

std::string lark_choice(std::span<const std::string> alternatives) {
  return fmt::format("({})", fmt::join(alternatives, " | "));
}

}  // namespace shardlm
