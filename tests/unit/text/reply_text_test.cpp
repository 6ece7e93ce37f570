#include "text/reply/reply_text.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <string>
#include <vector>

#include "draws.h"
#include "small_tokenizers.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

using Ids = std::vector<int32_t>;
using Strings = std::vector<std::string>;
using testing::ElementsAre;
using testing::HasSubstr;

// The piece for each token, and then what finish() returns.
Strings stream(ReplyText& reply, const Ids& ids) {
  Strings pieces;
  for (const int32_t id : ids) {
    pieces.push_back(reply.push(id));
  }
  pieces.push_back(reply.finish());
  return pieces;
}

Strings stream(const std::string& json, const Ids& prompt, const Ids& ids, const Strings& stops) {
  ReplyText reply(load_tokenizer(json), prompt, stops);
  return stream(reply, ids);
}

TEST(ReplyText, HoldsAnEmojiUntilItIsWhole) {
  for (const std::string& json : {byte_level_json(), sentencepiece_json()}) {
    EXPECT_THAT(stream(json, {}, {0xF0, 0x9F, 0x98, 0x80}, {}), ElementsAre("", "", "", "😀", ""));
  }
}

TEST(ReplyText, DoesNotFallBehindWhenEveryTokenEndsInsideACharacter) {
  EXPECT_THAT(stream(byte_level_json(), {}, {0xC3, 258, 258, 0xA9}, {}),
              ElementsAre("", "é", "é", "é", ""));
}

TEST(ReplyText, ReplacesOnlyTheBytesThatFormNoCharacter) {
  for (const std::string& json : {byte_level_json(), sentencepiece_json()}) {
    EXPECT_THAT(stream(json, {}, {'\n', 0xFF, 0xF0, 0x9F}, {}),
                ElementsAre("\n", "\uFFFD", "", "", "\uFFFD"));
  }
}

TEST(ReplyText, KeepsALeadingSpaceOnlyAfterText) {
  EXPECT_THAT(stream(sentencepiece_json(), {258, bos_id}, {257}, {}), ElementsAre(" a", ""));
  EXPECT_THAT(stream(sentencepiece_json(), {bos_id}, {bos_id, 257, 257}, {}),
              ElementsAre("", "a", " a", ""));
}

TEST(ReplyText, SendsNoByteOfAStopStringThatSpansThreeTokens) {
  EXPECT_THAT(stream(byte_level_json(), {}, {257, 'b', 256, 'c'}, {"aba"}),
              ElementsAre(" ", "", "", "", ""));
}

TEST(ReplyText, ReleasesTheStartOfAStopStringThatDoesNotCome) {
  EXPECT_THAT(stream(byte_level_json(), {}, {'x', 'y', '!', 'x'}, {"xyz"}),
              ElementsAre("", "", "xy!", "", "x"));
}

TEST(ReplyText, DoesNotLookForStopStringsInThePrompt) {
  EXPECT_THAT(stream(byte_level_json(), {'x'}, {'y'}, {"xy"}), ElementsAre("y", ""));
}

TEST(ReplyText, RefusesAStopStringThatIsEmptyOrNotText) {
  EXPECT_THAT(input_error_of([] { stream(byte_level_json(), {}, {}, {""}); }),
              HasSubstr("a stop string is empty"));
  EXPECT_THAT(input_error_of([] { stream(byte_level_json(), {}, {}, {"\xA9"}); }),
              HasSubstr("a stop string is not valid UTF-8"));
}

std::string cut_at_first_stop(const std::string& text, const Strings& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    for (size_t start = 0; start < end; ++start) {
      if (std::ranges::count(stops, text.substr(start, end - start)) > 0) {
        return text.substr(0, start);
      }
    }
  }
  return text;
}

void check_pieces(const Tokenizer& tokenizer, const std::vector<Ids>& parts) {
  const Ids prompt = draw_joined<Ids>({{bos_id}, {256}, {257}, {' '}, {0xC3, 0xA9}}, 2);
  const Ids ids = draw_joined(parts, 20);
  Strings stops(draw(4));
  for (std::string& stop : stops) {
    stop = draw_joined<std::string>({"a", "a", "b", " ", "é", "\uFFFD"}, 5);
  }
  std::erase(stops, "");

  Ids all = prompt;
  all.insert(all.end(), ids.begin(), ids.end());
  const std::string whole = tokenizer.decode(all).substr(tokenizer.decode(prompt).size());
  const std::string expected = cut_at_first_stop(whole, stops);

  ReplyText reply(tokenizer, prompt, stops);
  std::string text;
  for (const std::string& piece : stream(reply, ids)) {
    require_utf8(piece, "a piece");
    text += piece;
  }
  RC_ASSERT(text == expected);
  RC_ASSERT(reply.stopped() == (expected != whole));
}

TEST(ReplyText, PiecesAddUpToTheWholeTextCutAtTheFirstStopString) {
  std::vector<Ids> parts = {{256}, {257}, {258},    {259},  {'a'},
                            {'b'}, {' '}, {bos_id}, {9999}, {0xC3, 0xA9}};
  const Tokenizer sentencepiece = load_tokenizer(sentencepiece_json());
  EXPECT_TRUE(rc::check([&] { check_pieces(sentencepiece, parts); }));

  // Bytes that form no character, for which the other decoder gives up a whole run of bytes.
  for (const int32_t byte : {0xC3, 0xA9, 0xE0, 0xED, 0xF0, 0xF4, 0x80, 0x9F, 0xFF}) {
    parts.push_back({byte});
  }
  const Tokenizer byte_level = load_tokenizer(byte_level_json());
  EXPECT_TRUE(rc::check([&] { check_pieces(byte_level, parts); }));
}

TEST(StopFilter, FindsStopStringsThatOverlapThemselves) {
  EXPECT_TRUE(rc::check([] {
    const std::string stop = "a" + draw_joined<std::string>({"a", "ab"}, 5);
    const auto text = draw_joined<std::string>({"a", "b", stop.substr(0, stop.size() - 1)}, 12);
    StopFilter filter({stop});
    const std::string shown = filter.push(text);
    RC_ASSERT(shown + filter.finish() == text.substr(0, text.find(stop)));
  }));
}

}  // namespace
}  // namespace shardlm
