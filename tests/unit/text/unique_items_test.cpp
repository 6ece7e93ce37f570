#include "text/grammar/unique_items.h"

#include <gtest/gtest.h>

namespace shardlm {
namespace {

constexpr std::string_view schema_with_sets = R"({
  "$defs": {"set": {"type": "array", "uniqueItems": true}},
  "properties": {"list": {"type": "array"},
                 "sets": {"items": {"anyOf": [{"$ref": "#/$defs/set"}, {"type": "null"}]}},
                 "either": {"anyOf": [{"$ref": "#/$defs/set"}, {"type": "array"}]}}})";

TEST(UniqueItems, TakesRepeatsOutOfSetsAlone) {
  EXPECT_EQ(without_repeats(R"({"list": [1, 1], "either": [1, 1],
                                "sets": [[2, 1, 2.0], null, [{"a": 1, "b": 2}, {"b": 2, "a": 1}]]})",
                            schema_with_sets),
            R"({"list":[1,1],"either":[1,1],"sets":[[2,1],null,[{"a":1,"b":2}]]})");
}

TEST(UniqueItems, LeavesATextWithoutRepeatsOrWithoutAnEndAsItIs) {
  for (const char* text : {R"({ "sets": [[1, 2]] })", R"({"sets": [[1, 1)"}) {
    EXPECT_EQ(without_repeats(text, schema_with_sets), text);
  }
}

}  // namespace
}  // namespace shardlm
