// Tells how much memory llguidance would take to read a schema.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace shardlm {

// Where a value must fit several schemas at once, llguidance multiplies them out, with copies of
// what they refer to. A few lines can fill any memory that way, and its own limits count steps, not
// copies. This estimates the result from above, in parts of about the size of one small schema. It
// is infinite for a cycle of such copies. Throws InputError for a $ref that leads nowhere.
double expanded_schema_size(const nlohmann::ordered_json& root);

}  // namespace shardlm
