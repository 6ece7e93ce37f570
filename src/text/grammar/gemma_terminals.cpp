#include "text/grammar/gemma_terminals.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <vector>

#include "formats/files/characters.h"
#include "formats/json/json_file.h"
#include "text/reply/reply_form.h"

namespace shardlm {

void define_gemma_terminals(LarkRules& rules) {
  rules.define("GEMMA_QUOTE", lark_literal(gemma_quote));
  rules.define("GEMMA_STRING", gemma_string("TEXT"));
  rules.define("GEMMA_KEY", R"(/[^\s:,{}\[\]<"]([^:,{}\[\]<\n]*[^\s:,{}\[\]<])?/)");
}

std::string gemma_string(std::string_view text_terminal) {
  return fmt::format("GEMMA_QUOTE (({}) & ~(TEXT GEMMA_QUOTE TEXT)) GEMMA_QUOTE", text_terminal);
}

std::optional<std::string> gemma_constant(std::string_view text) {
  if (text.find(gemma_quote) != std::string_view::npos) return std::nullopt;
  return lark_literal(fmt::format("{0}{1}{0}", gemma_quote, text));
}

std::string gemma_key(std::string_view name) {
  std::vector ways{gemma_constant(name).value_or(lark_literal(Json(name).dump()))};
  const bool may_be_bare = !name.empty() && trim(name) == name && name.front() != '"' &&
                           name.find_first_of(":,{}[]<\n") == std::string_view::npos;
  if (may_be_bare) ways.push_back(lark_literal(name));
  return lark_choice(ways);
}

std::string gemma_key_other_than(std::span<const std::string> names) {
  std::vector<std::string> taken;
  taken.reserve(names.size());
  for (const std::string& name : names)
    taken.push_back(gemma_key(name));
  const std::string any = "(GEMMA_KEY | GEMMA_STRING)";
  return taken.empty() ? any : fmt::format("{} & ~{}", any, lark_choice(taken));
}

}  // namespace shardlm
