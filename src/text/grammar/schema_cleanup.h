// Takes out of a JSON schema what llguidance would refuse, though it need not be enforced.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json_fwd.hpp>

namespace shardlm {

// A strict schema is enforced whole, or refused. Of another, as much is enforced as can be.
enum class Strictness : uint8_t { strict, lenient };

// Visits the schema and then those within it, each of which is an object.
void for_each_schema(nlohmann::ordered_json& schema,
                     const std::function<void(nlohmann::ordered_json&)>& visit);

// Drops hints, such as an unknown format, and respells what zod and pydantic write. A reply that
// fits the result fits the schema, once without_repeats() has seen it.
void clean_schema(nlohmann::ordered_json& schema, Strictness strictness);

}  // namespace shardlm
