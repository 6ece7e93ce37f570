// Writes a tool's parameters, as the keyword arguments of a call in Python, as rules of a grammar.
#pragma once

#include <string>

#include "text/grammar/lark_rules.h"
#include "text/grammar/schema_rules.h"
#include "text/reply/reply_form.h"

namespace shardlm {

// What follows "NAME(", with the closing bracket. Each value is JSON. For a strict schema it throws
// InputError for what this form cannot be held to.
std::string python_parameters(LarkRules& rules, SchemaRules& schema, const Tool& tool);

}  // namespace shardlm
