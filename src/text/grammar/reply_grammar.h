// Writes the form of a reply as a grammar.
#pragma once

#include <cstddef>
#include <string>

#include "text/grammar/lark_rules.h"
#include "text/reply/reply_form.h"

namespace shardlm {

struct GrammarPlan {
  // If set, a part of a schema that llguidance refuses is written in another way, or left out.
  GrammarProbe probe;
  // If not, the arguments of a tool that is not strict may be any object.
  bool holds_lenient_tools = true;
};

// Throws InputError if the strict schemas are too large.
void check_schema_bytes(const ReplyForm& form);

// In llguidance's dialect of Lark, for a form with tools or a schema. Throws InputError for what is
// plain to see cannot be enforced.
std::string reply_grammar(const ReplyForm& form, const GrammarPlan& plan);

}  // namespace shardlm
