#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_file.h"
#include "text/bridge_call.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

// GPT-2's alphabet. Printable Latin-1 stands for itself, and the rest follow from U+0100 on.
constexpr std::array<unsigned, 256> alphabet = [] {
  std::array<unsigned, 256> letters{};
  unsigned next = 0x100;
  for (unsigned byte = 0; byte < letters.size(); ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    letters[byte] = printable ? byte : next++;
  }
  return letters;
}();

std::string spell_byte(unsigned byte, ByteSpelling how) {
  if (how == ByteSpelling::fallback) return fmt::format("<0x{:02X}>", byte);
  const unsigned letter = alphabet[byte];
  if (letter < 0x80) return {static_cast<char>(letter)};
  return {static_cast<char>(0xC0U | (letter >> 6U)), static_cast<char>(0x80U | (letter & 0x3FU))};
}

std::optional<std::string> read_alphabet(std::string_view spelling) {
  std::string bytes;
  for (size_t index = 0; index < spelling.size(); ++index) {
    unsigned letter = static_cast<unsigned char>(spelling[index]);
    if (letter >= 0xE0) return std::nullopt;
    if (letter >= 0x80) {
      letter = ((letter & 0x1FU) << 6U) | (static_cast<unsigned char>(spelling[++index]) & 0x3FU);
    }
    const auto byte = std::ranges::find(alphabet, letter) - alphabet.begin();
    if (byte == std::ssize(alphabet)) return std::nullopt;
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

// The bytes that a token spells, if it is written as bytes.
std::optional<std::string> read_bytes(std::string_view spelling, ByteSpelling how) {
  if (how == ByteSpelling::alphabet) return read_alphabet(spelling);
  if (how == ByteSpelling::none || spelling.size() != 6 || !spelling.starts_with("<0x")) {
    return std::nullopt;
  }
  unsigned char byte = 0;
  if (*std::from_chars(&spelling[3], &spelling[5], byte, 16).ptr != '>') return std::nullopt;
  return std::string(1, static_cast<char>(byte));
}

bool occurs_in_utf8(unsigned byte) {
  return byte < 0xC0 || (byte >= 0xC2 && byte <= 0xF4);
}

template <class Item>
std::vector<Item> items_in(std::string_view bytes) {
  std::vector<Item> items(bytes.size() / sizeof(Item));
  if (!items.empty()) std::memcpy(items.data(), bytes.data(), bytes.size());
  return items;
}

}  // namespace

bool has_tokenizer(const std::filesystem::path& folder) {
  std::error_code unreadable;
  return exists(folder / "tokenizer.json", unreadable);
}

Tokenizer::Tokenizer(const std::filesystem::path& folder) : origin_(folder / "tokenizer.json") {
  if (!has_tokenizer(folder)) {
    throw InputError(
        "{}: no such file, and text needs it. Copy it from the model's repository, have "
        "transformers' save_pretrained write it, or give token ids in place of text",
        origin_);
  }
  constexpr std::string_view damaged = "is damaged or is no tokenizer, so download it again";
  BridgeTokenizer* loaded = nullptr;
  take_output(bridge_tokenizer_new(bridge_text(read_text_file(origin_)), &loaded), origin_,
              damaged);
  handle_.reset(loaded, bridge_tokenizer_free);

  Pipeline pipeline =
      read_pipeline(folder, take_output(bridge_tokenizer_pipeline(loaded), origin_, damaged));
  take_output(bridge_tokenizer_add_tokens(loaded, bridge_text(pipeline.added_tokens_json),
                                          pipeline.split_special_tokens),
              origin_, "does not fit tokenizer_config.json");
  added_tokens_ = std::make_shared<const std::vector<AddedToken>>(std::move(pipeline.added_tokens));
  byte_spelling_ = pipeline.traits.byte_spelling;
  folds_text_ = pipeline.traits.folds;
  find_token_bound(pipeline.traits);
}

void Tokenizer::find_token_bound(const PipelineTraits& traits) {
  if (traits.max_shrinkage == 0) return;
  bool keeps_all = true;
  for (unsigned byte = 0; byte < kept_bytes_.size(); ++byte) {
    // BPE silently drops a byte that its vocabulary lacks.
    kept_bytes_[byte] =
        bridge_vocabulary_contains(handle_.get(), bridge_text(spell_byte(byte, byte_spelling_)));
    if (occurs_in_utf8(byte) && !kept_bytes_[byte]) keeps_all = false;
  }
  // In these cases one byte may take others with it.
  if (!keeps_all && (traits.normalizes || byte_spelling_ == ByteSpelling::fallback)) {
    kept_bytes_.reset();
  }
  const size_t longest = std::max({size_t{1}, bridge_vocabulary_longest_bytes(handle_.get()),
                                   traits.longest_added_token_bytes});
  max_bytes_per_token_ = longest * traits.max_shrinkage;
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens,
                                       std::span<const uint32_t> literal) const {
  require_utf8(text, "the text");
  return items_in<int32_t>(
      take_output(bridge_tokenizer_encode(handle_.get(), bridge_text(text), literal.data(),
                                          literal.size(), add_special_tokens),
                  origin_, "cannot encode the text"));
}

std::vector<LocatedToken> Tokenizer::locate(std::string_view text, bool add_special_tokens,
                                            size_t count, std::span<const uint32_t> literal) const {
  require_utf8(text, "the text");
  // The tokens just before a cut may differ from the whole text's.
  const size_t enough = count + 256;
  for (size_t bytes = 6 * enough;; bytes *= 2) {
    const std::string_view start = text.substr(0, character_start(text, bytes));
    const size_t within = std::ranges::lower_bound(literal, start.size()) - literal.begin();
    auto tokens = items_in<LocatedToken>(
        take_output(bridge_tokenizer_locate(handle_.get(), bridge_text(start), literal.data(),
                                            within, add_special_tokens),
                    origin_, "cannot encode the text"));
    if (start.size() < text.size() && tokens.size() < enough) continue;
    tokens.resize(std::min(count, tokens.size()));
    return tokens;
  }
}

std::string Tokenizer::decode(std::span<const int32_t> ids) const {
  return decode(ids, /*skip_special_tokens=*/true);
}

std::string Tokenizer::decode_with_special_tokens(std::span<const int32_t> ids) const {
  return decode(ids, /*skip_special_tokens=*/false);
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  const std::vector<uint32_t> unsigned_ids(ids.begin(), ids.end());
  return take_output(
      bridge_tokenizer_decode(handle_.get(), unsigned_ids.data(), ids.size(), skip_special_tokens),
      origin_, "cannot decode the tokens");
}

std::string Tokenizer::token_bytes(int32_t id, bool starts_text) const {
  std::string alone = decode(std::array{id});
  if (alone.find(replacement_character) != std::string::npos) {
    if (const auto bytes = read_bytes(spelling(id), byte_spelling_)) return *bytes;
  }
  if (starts_text) return alone;
  // The second copy shows how the decoder treats this token after another.
  const std::string twice = decode(std::array{id, id});
  return twice.substr(std::min(alone.size(), twice.size()));
}

size_t Tokenizer::min_token_count(std::string_view text) const {
  const auto kept =
      std::ranges::count_if(text, [&](unsigned char byte) { return kept_bytes_[byte]; });
  return static_cast<size_t>(kept) / max_bytes_per_token_;
}

std::string Tokenizer::spelling(int32_t id) const {
  return take_output(bridge_tokenizer_spelling(handle_.get(), static_cast<uint32_t>(id)), origin_,
                     "cannot decode the tokens");
}

}  // namespace shardlm
