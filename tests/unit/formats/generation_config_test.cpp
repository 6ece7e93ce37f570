#include "formats/generation_config.h"

#include <gmock/gmock.h>

#include "support/input_error.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

GenerationConfig read(std::string_view text) {
  const TempDir folder;
  folder.write("generation_config.json", text);
  return read_generation_config(folder.path());
}

TEST(GenerationConfig, AbsentKeysTakeTransformersDefaults) {
  const GenerationConfig config = read(R"({"top_k": null})");
  EXPECT_FALSE(config.do_sample);
  EXPECT_EQ(config.temperature, 1);
  EXPECT_EQ(config.top_k, 0);
  EXPECT_EQ(config.top_p, 1);
  EXPECT_EQ(config.max_new_tokens, std::nullopt);
  EXPECT_THAT(config.eos_ids, IsEmpty());
}

TEST(GenerationConfig, ReadsEverySupportedKey) {
  const GenerationConfig config = read(R"({
    "do_sample": true, "temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25,
    "repetition_penalty": 2, "max_new_tokens": 9, "stop_strings": ["a", "b"],
    "eos_token_id": [4, 3]})");
  EXPECT_TRUE(config.do_sample);
  EXPECT_EQ(config.temperature, 0.5);
  EXPECT_EQ(config.top_k, 7);
  EXPECT_EQ(config.top_p, 0.75);
  EXPECT_EQ(config.min_p, 0.25);
  EXPECT_EQ(config.repetition_penalty, 2);
  EXPECT_EQ(config.max_new_tokens, 9);
  EXPECT_THAT(config.stop_strings, ElementsAre("a", "b"));
  EXPECT_THAT(config.eos_ids, ElementsAre(4, 3));
  EXPECT_THAT(config.unsupported, IsEmpty());
}

TEST(GenerationConfig, OneValueStandsForAListAndMinusOneForNone) {
  EXPECT_THAT(read(R"({"eos_token_id": 0})").eos_ids, ElementsAre(0));
  EXPECT_THAT(read(R"({"stop_strings": "end"})").stop_strings, ElementsAre("end"));
  EXPECT_THAT(read(R"({"eos_token_id": -1})").eos_ids, IsEmpty());
  EXPECT_EQ(read(R"({"top_k": -1})").top_k, 0);
}

TEST(GenerationConfig, TheModelsConfigCountsOnlyWithoutAFileOfItsOwn) {
  const TempDir folder;
  folder.write("config.json", R"({"eos_token_id": 5})");
  EXPECT_THAT(read_generation_config(folder.path()).eos_ids, ElementsAre(5));
  folder.write("generation_config.json", "{}");
  EXPECT_THAT(read_generation_config(folder.path()).eos_ids, IsEmpty());
}

TEST(GenerationConfig, ListsUnsupportedKeysOnlyIfTheyWouldHaveAnEffect) {
  const GenerationConfig neutral = read(R"({
    "num_beams": 1, "typical_p": 1.0, "no_repeat_ngram_size": 0, "suppress_tokens": [],
    "forced_bos_token_id": null, "max_length": 20, "length_penalty": 2.0})");
  EXPECT_THAT(neutral.unsupported, IsEmpty());
  const GenerationConfig active = read(R"({
    "num_beams": 4, "no_repeat_ngram_size": 3, "forced_bos_token_id": 0, "max_length": 50})");
  EXPECT_THAT(active.unsupported, ElementsAre("forced_bos_token_id", "max_length",
                                              "no_repeat_ngram_size", "num_beams"));
}

TEST(GenerationConfig, RefusesValuesOutOfRange) {
  EXPECT_THAT([] { read(R"({"temperature": -1})"); }, refuses_with("temperature is -1"));
  EXPECT_THAT([] { read(R"({"repetition_penalty": 0})"); }, refuses_with("repetition_penalty"));
  EXPECT_THAT([] { read(R"({"eos_token_id": [4294967297]})"); }, refuses_with("eos_token_id"));
  EXPECT_THAT([] { read(R"({"stop_strings": [""]})"); }, refuses_with("cannot be empty"));
}

}  // namespace
}  // namespace shardlm
