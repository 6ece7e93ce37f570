// Writes a tool's parameters, in the XML form of a call, as rules of a grammar.
#pragma once

#include <string>

#include "text/grammar/lark_rules.h"
#include "text/grammar/schema_rules.h"
#include "text/reply/reply_form.h"

namespace shardlm {

// What the rules of any xml_parameters() use.
void define_xml_terminals(LarkRules& rules);

// What follows <function=NAME>, with </function>. Under a strict `strictness` it throws InputError
// for what this form cannot be held to.
std::string xml_parameters(LarkRules& rules, SchemaRules& schema, const Tool& tool,
                           Strictness strictness);

}  // namespace shardlm
