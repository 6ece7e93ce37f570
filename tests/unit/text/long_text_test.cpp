#include "text/tokenizer/long_text.h"

#include <gmock/gmock.h>

#include <array>
#include <random>
#include <string>
#include <string_view>

#include "unit/text/small_tokenizers.h"

namespace shardlm {
namespace {

constexpr size_t small_piece_bytes = 1024;

// Runs of one word, some of them longer than a piece.
std::string text_of_runs(unsigned seed) {
  constexpr auto words = std::to_array<std::string_view>({"a", " ", " a", "é", "\n", "<s>", "日b"});
  std::minstd_rand generator(seed);
  std::string text;
  while (text.size() < 8 * small_piece_bytes) {
    const std::string_view word = words[generator() % words.size()];
    for (size_t count = generator() % (generator() % 100 == 0 ? 3000 : 7); count > 0; --count) {
      text += word;
    }
  }
  return text;
}

TEST(LongText, PiecesGiveTheIdsOfTheWholeText) {
  for (const std::string& json : {byte_level_json(), sentencepiece_json()}) {
    const Tokenizer tokenizer = load_tokenizer(json);
    for (unsigned seed = 1; seed <= 12; ++seed) {
      const std::string text = seed == 1 ? std::string(5001, 'a') : text_of_runs(seed);
      EXPECT_EQ(encode_in_pieces(tokenizer, text, small_piece_bytes), tokenizer.encode(text, true))
          << seed;
    }
  }
}

TEST(LongText, ABadByteIsPlacedInTheWholeText) {
  const Tokenizer tokenizer = load_tokenizer(byte_level_json());
  const std::string text = std::string(5000, 'b') + "\xFF";
  EXPECT_EQ(input_error_of([&] { encode_in_pieces(tokenizer, text, small_piece_bytes); }),
            input_error_of([&] { tokenizer.encode(text, true); }));
}

}  // namespace
}  // namespace shardlm
