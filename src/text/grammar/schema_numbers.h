// Keeps a schema's numbers within what llguidance can take.
#pragma once

#include <nlohmann/json_fwd.hpp>

namespace shardlm {

// llguidance reads numbers as doubles and bounds as 64-bit integers, and recurses without end on
// the least of those. A wider bound is drawn in, which lets no more replies through. Throws
// InputError where that cannot help, and for a constant that a double would change.
void limit_numbers(nlohmann::ordered_json& schema);

}  // namespace shardlm
