// The strings and keys of Gemma 4's notation for a call's arguments, as terminals of a grammar.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/grammar/lark_rules.h"

namespace shardlm {

// What the others use, and GEMMA_STRING, which is any string.
void define_gemma_terminals(LarkRules& rules);

// A string whose text matches the terminal.
std::string gemma_string(std::string_view text_terminal);

// None for a text that has the quote in it, which this notation cannot write.
std::optional<std::string> gemma_constant(std::string_view text);

// Each way to write this key that the call's reader takes for it.
std::string gemma_key(std::string_view name);
std::string gemma_key_other_than(std::span<const std::string> names);

}  // namespace shardlm
