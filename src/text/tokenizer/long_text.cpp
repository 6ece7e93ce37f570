#include "text/tokenizer/long_text.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <span>

#include "formats/files/characters.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

// In a long run of one letter, or of digits, the tokens depend on where a piece starts.
constexpr size_t starts_to_try = 64;

struct PlacedToken {
  int32_t id = 0;
  // In the whole text.
  size_t end = 0;

  bool operator==(const PlacedToken&) const = default;
};

struct TextPiece {
  size_t begin = 0;
  size_t end = 0;
  std::vector<PlacedToken> tokens;

  TextPiece(const Tokenizer& tokenizer, std::string_view text, size_t first_byte, size_t bytes)
      : begin(character_start(text, first_byte)), end(character_start(text, first_byte + bytes)) {
    constexpr size_t all = std::numeric_limits<uint32_t>::max();
    for (const LocatedToken& token :
         tokenizer.locate(text.substr(begin, end - begin), /*add_special_tokens=*/false, all)) {
      tokens.push_back({token.id, begin + token.end});
    }
  }

  // From the first token that ends at `from` or later, up to the first that ends at `to` or later.
  std::span<const PlacedToken> between(size_t from, size_t to) const {
    const auto reaching = [this](size_t offset) {
      return std::ranges::find_if(tokens, [=](PlacedToken token) { return token.end >= offset; });
    };
    return {reaching(from), reaching(to)};
  }
};

// Where the next piece is to start, and from where its tokens count.
struct Seam {
  size_t begin = 0;
  size_t from = 0;
};

// A cut changes the tokens near it. Of three margins at the piece's end, the middle one is far from
// that end and from the next piece's start, and if both agree there, neither cut has reached it.
std::optional<Seam> find_seam(const Tokenizer& tokenizer, std::string_view text,
                              const TextPiece& piece, size_t margin) {
  const size_t to = piece.end - margin;
  const size_t from = to - margin;
  const std::span<const PlacedToken> ours = piece.between(from, to);
  if (ours.empty()) return std::nullopt;
  for (size_t shift = 0; shift < std::min(starts_to_try, margin); ++shift) {
    const TextPiece next(tokenizer, text, from - margin - shift, (4 * margin) + shift);
    if (std::ranges::equal(ours, next.between(from, to))) return Seam{next.begin, from};
  }
  return std::nullopt;
}

// What the tokenizer puts before a text's own tokens, and after them.
struct TokenFrame {
  std::vector<int32_t> opening;
  std::vector<int32_t> closing;
};

TokenFrame frame_of(const Tokenizer& tokenizer, std::string_view sample) {
  const std::vector<int32_t> framed = tokenizer.encode(sample, /*add_special_tokens=*/true);
  const auto own =
      std::ranges::search(framed, tokenizer.encode(sample, /*add_special_tokens=*/false));
  return {{framed.begin(), own.begin()}, {own.end(), framed.end()}};
}

}  // namespace

std::vector<int32_t> encode_in_pieces(const Tokenizer& tokenizer, std::string_view text,
                                      size_t piece_bytes) {
  if (text.size() <= piece_bytes) return tokenizer.encode(text, /*add_special_tokens=*/true);
  require_utf8(text, "the text");
  const TokenFrame frame = frame_of(tokenizer, text.substr(0, character_start(text, piece_bytes)));

  std::vector<int32_t> ids = frame.opening;
  Seam start;
  for (size_t bytes = piece_bytes;;) {
    const TextPiece piece(tokenizer, text, start.begin, bytes);
    const bool is_last = piece.end == text.size();
    const std::optional<Seam> seam =
        is_last ? Seam{.from = text.size() + 1} : find_seam(tokenizer, text, piece, bytes / 128);
    if (!seam) {
      bytes *= 2;
      continue;
    }
    for (const PlacedToken& token : piece.between(start.from, seam->from)) {
      ids.push_back(token.id);
    }
    if (is_last) break;
    start = *seam;
    // The next piece must reach well past its seam, which is further in after a piece that grew.
    bytes = std::max(piece_bytes, bytes / 2);
  }
  ids.insert(ids.end(), frame.closing.begin(), frame.closing.end());
  return ids;
}

}  // namespace shardlm
