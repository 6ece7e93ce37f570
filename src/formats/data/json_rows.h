// Finds the objects of JSON Lines or of a JSON array, without parsing them.
#pragma once

#include <cstdint>
#include <string_view>

#include "formats/data/row_index.h"

namespace shardlm {

// Whether a text starts as an object with a key does, or as an array of them.
bool starts_like_json_rows(std::string_view text);

// A Scanner. An object may span lines.
class JsonRowScanner {
 public:
  ScannedSpan operator()(std::string_view rest);

  bool is_inside_array() const { return place_ == Place::inside_array; }

 private:
  enum class Place : uint8_t { start, between_lines, inside_array, after_array };

  Place place_ = Place::start;
};

}  // namespace shardlm
