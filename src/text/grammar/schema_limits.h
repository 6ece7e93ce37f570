// Keeps a schema within what llguidance can take: the memory to read it, and its numbers.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace shardlm {

// Where a value must fit several schemas at once, llguidance multiplies them out, with copies of
// what they refer to. A few lines can fill any memory that way, and its own limits count steps, not
// copies. This estimates the result from above, in parts of about the size of one small schema. It
// is infinite for a cycle of such copies. Throws InputError for a $ref that leads nowhere.
double expanded_schema_size(const nlohmann::ordered_json& root);

// llguidance reads numbers as doubles and bounds as 64-bit integers, and recurses without end on
// the least of those. A wider bound is drawn in, which lets no more replies through. Throws
// InputError where that cannot help, and for a constant that a double would change.
void limit_numbers(nlohmann::ordered_json& schema);

}  // namespace shardlm
