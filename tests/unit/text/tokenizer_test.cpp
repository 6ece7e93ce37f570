#include "text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "small_tokenizers.h"

namespace shardlm {
namespace {

using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

TEST(Tokenizer, AddsSpecialTokensOnlyWhenAsked) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  EXPECT_THAT(tokenizer.encode("b a", true), ElementsAre(bos_id, 'b', 257));
  EXPECT_THAT(tokenizer.encode("b a", false), ElementsAre('b', 257));
}

TEST(Tokenizer, TakesEmptyInput) {
  const Tokenizer tokenizer = load_tokenizer(sentencepiece_json());
  EXPECT_THAT(tokenizer.encode({}, false), IsEmpty());
  EXPECT_EQ(tokenizer.decode({}), "");
}

TEST(Tokenizer, KeepsZeroBytes) {
  for (const std::string& json : {byte_level_json(), sentencepiece_json()}) {
    const Tokenizer tokenizer = load_tokenizer(json);
    EXPECT_EQ(tokenizer.decode(tokenizer.encode("a\0b\0"s, true)), "a\0b\0"s);
  }
}

TEST(Tokenizer, DecodesSpecialAndUnknownIdsToNothing) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  EXPECT_EQ(tokenizer.decode(std::vector<int32_t>{bos_id, 'x', 5000, -1, 'y'}), "xy");
}

TEST(Tokenizer, NamesTheOffsetOfInvalidUtf8) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  // Latin-1, a stray continuation, a cut character, overlong forms, a surrogate, past U+10FFFF.
  for (const char* bad : {"\xE9 ", "\x80", "\xF0\x9F\x98", "\xC0\x80", "\xE0\x9F\xBF",
                          "\xF0\x8F\xBF\xBF", "\xED\xA0\x80", "\xF4\x90\x80\x80"}) {
    EXPECT_THAT(input_error_of([&] { tokenizer.encode("aé"s + bad, true); }),
                HasSubstr("not valid UTF-8 at byte offset 3"));
  }
}

TEST(Tokenizer, BoundsTheTokenCountOfAHugeText) {
  for (const std::string& json : {byte_level_json(), sentencepiece_json()}) {
    const Tokenizer tokenizer = load_tokenizer(json);
    const std::string text(150'000, 'a');
    EXPECT_GE(tokenizer.min_token_count(text), 25'000U);
    EXPECT_LE(tokenizer.min_token_count(text), tokenizer.encode(text, false).size());
  }
}

TEST(Tokenizer, GivesTheSameIdsOnSeveralThreads) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  std::vector<std::vector<int32_t>> results(4);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (std::vector<int32_t>& result : results) {
      threads.emplace_back([&] { result = tokenizer.encode("aaaa a", false); });
    }
  }
  EXPECT_THAT(results, testing::Each(ElementsAre(259, 257)));
}

TEST(Tokenizer, StartsNoThread) {
  const auto thread_count = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = thread_count();
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  tokenizer.decode(tokenizer.encode("some words", true));
  EXPECT_LE(thread_count(), before);
}

TEST(Tokenizer, ReadsAFileWithAByteOrderMark) {
  EXPECT_THAT(load_tokenizer("\xEF\xBB\xBF" + byte_level_json() + "\r\n").encode("aa", false),
              ElementsAre(256));
}

TEST(Tokenizer, NamesAMissingFileAndTheRemedy) {
  const TempDir folder;
  EXPECT_FALSE(has_tokenizer(folder.path()));
  EXPECT_THAT(input_error_of([&] { return Tokenizer(folder.path()); }),
              AllOf(HasSubstr((folder.path() / "tokenizer.json").string()), HasSubstr("Copy it")));
}

TEST(Tokenizer, NamesADamagedFileAndTheRemedy) {
  // The crate's reader panics on the last of these.
  for (const std::string& json :
       {""s, "[]"s, "{}"s, "\xFF"s, byte_level_json().substr(0, 900),
        small_tokenizer_json(R"("decoder": null)", R"("vocab": {"a": 0}, "merges": ["a b"])"),
        R"({"normalizer": {"type": "Precompiled", "precompiled_charsmap": 1}})"s}) {
    EXPECT_THAT(input_error_of([&] { load_tokenizer(json); }),
                AllOf(HasSubstr("tokenizer.json: is damaged"), HasSubstr("download it again")));
  }
}

TEST(Tokenizer, NamesDamagedSettings) {
  const TempDir folder;
  folder.write("tokenizer.json", byte_level_json());
  for (const char* settings :
       {"{", "[]", R"({"bos_token": 1})", R"({"eos_token": {"content": null}})",
        R"({"added_tokens_decoder": {"x": "y"}})", R"({"added_tokens_decoder": [1]})",
        R"({"additional_special_tokens": [[]]})", R"({"split_special_tokens": "yes"})"}) {
    folder.write("tokenizer_config.json", settings);
    EXPECT_THAT(input_error_of([&] { return Tokenizer(folder.path()); }),
                HasSubstr("tokenizer_config.json: "))
        << settings;
  }
}

TEST(Tokenizer, KeepsItsOwnStepsWhenTheNamedClassIsForAnotherKindOfVocabulary) {
  const TempDir folder;
  folder.write("tokenizer.json", byte_level_json());
  folder.write("tokenizer_config.json", R"({"tokenizer_class": "LlamaTokenizerFast"})");
  EXPECT_THAT(Tokenizer(folder.path()).encode("b a", false), ElementsAre('b', 257));
}

}  // namespace
}  // namespace shardlm
