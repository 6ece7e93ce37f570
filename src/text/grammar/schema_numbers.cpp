#include "text/grammar/schema_numbers.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/json/json_file.h"

namespace shardlm {
namespace {

constexpr double first_inexact_integer = 0x1p53;
// The last double below 2^63.
constexpr double widest_bound = 0x1p63 - 1024;

[[noreturn]] void refuse(const Json& number) {
  throw InputError("the JSON schema cannot be enforced: its number {} is too large", number.dump());
}

void check_constants(const Json& value) {
  if (value.is_number() && std::abs(value.get<double>()) >= first_inexact_integer) refuse(value);
  if (!value.is_structured()) return;
  for (const Json& item : value) {
    check_constants(item);
  }
}

// `widest` has the sign of the side that the bound closes.
void limit_bound(Json& bound, double widest) {
  const double share = bound.get<double>() / widest;
  if (share < -1) refuse(bound);
  if (share > 1) bound = widest;
}

}  // namespace

// It goes everywhere, as a $ref may.
void limit_numbers(Json& schema) {
  if (!schema.is_structured()) return;
  for (const auto& [key, value] : schema.items()) {
    if (key == "const" || key == "enum") {
      check_constants(value);
    } else if (!value.is_number()) {
      limit_numbers(value);
    } else if (key == "minimum" || key == "exclusiveMinimum") {
      limit_bound(value, -widest_bound);
    } else if (key == "maximum" || key == "exclusiveMaximum") {
      limit_bound(value, widest_bound);
    }
  }
}

}  // namespace shardlm
