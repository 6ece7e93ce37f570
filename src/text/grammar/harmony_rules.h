// The rules for a reply in Harmony.
#pragma once

#include <span>
#include <string>

#include "text/grammar/lark_rules.h"
#include "text/reply/reply_form.h"

namespace shardlm {

// Returns the body of the first rule. `arguments` has a rule for each of the form's tools, and
// `content` is one for its schema, or empty if no content has to fit one.
std::string write_harmony_rules(LarkRules& rules, const ReplyForm& form,
                                std::span<const std::string> arguments, const std::string& content);

}  // namespace shardlm
