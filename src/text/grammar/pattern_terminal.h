// Writes a JSON schema's pattern as a terminal of a grammar.
//
// llguidance's regular expressions have no lookaheads, which zod and pydantic write. Its terminals
// have `&` and `~`, and a lookahead is one of those over all the rest of the text.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

bool has_lookahead(std::string_view pattern);

// Matches whole texts in which the pattern is found. None for an assertion that looks behind, or
// that stands in a repeated group. The terminal may still be one that llguidance refuses.
std::optional<std::string> pattern_terminal(std::string_view pattern);

}  // namespace shardlm
