#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <string>

#include "formats/json/json_file.h"
#include "formats/json/json_object.h"
#include "support/input_error.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using namespace std::string_literals;

auto parsing(const std::string& text) {
  return [text] { parse_json(text, "f.json"); };
}

TEST(TextFile, LosesOnlyItsByteOrderMark) {
  const TempDir folder;
  const std::string text = "a\r\n\0b"s + std::string(200'000, 'c');
  EXPECT_EQ(read_text_file(folder.write("marked", "\xEF\xBB\xBF" + text)), text);
  EXPECT_EQ(read_text_file(folder.write("empty", "")), "");
}

TEST(TextFile, ErrorsNameTheCause) {
  const TempDir folder;
  EXPECT_THAT([&] { read_text_file(folder.path() / "gone"); }, refuses_with("gone: no such file"));
  EXPECT_THAT([&] { read_text_file(folder.path()); }, refuses_with("is a folder"));
  EXPECT_THAT([&] { read_text_file(folder.write("wide", "\xFF\xFE{")); }, refuses_with("UTF-16"));
}

TEST(ParseJson, AgreesWithTheLibrarysOwnBuilder) {
  for (const char* text : {
           "null",
           "[1, -2, 3.5, 18446744073709551615, true, \"\\u00e9\", [], {}]",
           R"({"z": {"b": [{"": null}, [[]]], "a": {}}, "y": [1, {"x": 2}, 3]})",
           R"({"a": 1, "b": 2, "a": {"c": 3}, "d": 4})",
       }) {
    EXPECT_EQ(parse_json(text, "f.json").dump(), Json::parse(text).dump());
  }
}

TEST(ParseJson, ErrorsGiveTheLineAndColumn) {
  EXPECT_THAT(parsing("{\r\n \"é\": 1,}"),
              refuses_with("f.json: not valid JSON at line 2, column 9: unexpected '}'"));
  EXPECT_THAT(parsing("[1"), refuses_with("column 3: unexpected end of input"));
  EXPECT_THAT(parsing("\"\xFF\""), refuses_with("UTF-8"));
  EXPECT_THAT(parsing("// note\n{}"), refuses_with("JSON has no comments"));
  EXPECT_THAT(parsing("1e999"), refuses_with("number overflow"));
  EXPECT_THAT(parsing("{}\0junk"s), refuses_with("column 3: a zero byte"));
  EXPECT_THAT(parsing(" \n"), refuses_with("is empty"));
}

TEST(ParseJson, RefusesNestingPastTheLimit) {
  const auto nested = [](size_t depth) { return std::string(depth, '[').append(depth, ']'); };
  EXPECT_NO_THROW(parsing(nested(max_json_depth))());
  EXPECT_THAT(parsing(nested(max_json_depth + 1)), refuses_with("nested"));
  EXPECT_THAT(parsing(nested(1'000'000)), refuses_with("nested"));
}

TEST(JsonObject, ReadsTypedMembersAndTakesNullAsAbsent) {
  const auto object = JsonObject::parse(
      R"({"n": 3, "none": null, "off": false, "list": [1, 2], "in": {"s": "x"}})", "f.json");
  EXPECT_EQ(object.get<int64_t>("n", {3, 3}), 3);
  EXPECT_EQ(object.get<double>("n"), 3.0);
  EXPECT_THAT(object.get<std::vector<int64_t>>("list"), testing::ElementsAre(1, 2));
  EXPECT_EQ(object.get<JsonObject>("in").get<std::string>("s"), "x");
  EXPECT_EQ(object.find<bool>("none"), std::nullopt);
  EXPECT_TRUE(object.is_null("none"));
  EXPECT_FALSE(object.is_null("other"));
  EXPECT_TRUE(object.has("off"));
  EXPECT_FALSE(object.is_set("off"));
}

TEST(JsonObject, ErrorsNameTheFileTheKeyAndTheValue) {
  const auto inner =
      JsonObject::parse(R"({"in": {"n": 1.5, "big": 9223372036854775808, "list": [1, "2"]}})", "f")
          .get<JsonObject>("in");
  EXPECT_THAT([&] { inner.get<bool>("x"); }, refuses_with("f: in.x is missing"));
  EXPECT_THAT([&] { inner.find<int64_t>("n"); }, refuses_with("f: in.n is 1.5, but must be a 64"));
  EXPECT_THAT([&] { inner.find<int64_t>("big"); }, refuses_with("9223372036854775808"));
  EXPECT_THAT([&] { inner.get<std::vector<int64_t>>("list"); }, refuses_with("list of integers"));
  const auto read_fraction = [&] { inner.find<double>("n", {0, 1}); };
  EXPECT_THAT(read_fraction, refuses_with("must be from 0 to 1"));
  EXPECT_THAT([] { JsonObject::parse("[]", "f"); }, refuses_with("f: holds a JSON array"));
}

TEST(Printable, IsOneShortLineOfWholeCharacters) {
  EXPECT_EQ(printable("é\n\x1b"), "é\\x0a\\x1b");
  const std::string start(119, 'a');
  EXPECT_EQ(printable(start + "éé"), start + "é...");
}

}  // namespace
}  // namespace shardlm
