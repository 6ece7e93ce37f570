// Writes the form of a reply as a grammar.
#pragma once

#include <optional>
#include <string>

#include "text/reply_form.h"

namespace shardlm {

// In llguidance's dialect of Lark, or none if the form leaves the model free. Throws InputError for
// schemas that are too large.
std::optional<std::string> reply_grammar(const ReplyForm& form);

}  // namespace shardlm
