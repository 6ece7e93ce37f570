#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/bridge_call.h"
#include "formats/files/characters.h"
#include "formats/gguf/model_file.h"
#include "formats/json/json_file.h"
#include "formats/model_files.h"
#include "formats/tiktoken_file.h"
#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/settings.h"
#include "text/tokenizer/tiktoken.h"
#include "text/utf8.h"

namespace shardlm {
namespace {

std::string spell_byte(unsigned byte, ByteSpelling how) {
  if (how == ByteSpelling::fallback) return fmt::format("<0x{:02X}>", byte);
  return spell_in_alphabet(std::string(1, static_cast<char>(byte)));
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

// A stage is null, one step, or a sequence of stages.
std::vector<const Json*> steps_of(const Json& stage) {
  std::vector<const Json*> steps;
  std::vector<const Json*> unvisited = {&stage};
  while (!unvisited.empty()) {
    const Json& next = *unvisited.back();
    unvisited.pop_back();
    if (next.is_object() && next.at("type") != "Sequence") {
      steps.push_back(&next);
    } else if (next.is_structured()) {
      for (const Json& part : next) {
        unvisited.push_back(&part);
      }
    }
  }
  return steps;
}

bool has_step(const Json& stage, const char* type) {
  return std::ranges::any_of(steps_of(stage),
                             [&](const Json* step) { return step->at("type") == type; });
}

// The added tokens of tokenizer.json, and then those that only the settings have, which get their
// ids in this order. The settings may hide one of the file's, but not change how it is matched.
Json merge_added_tokens(const TokenizerSettings& settings, Json tokens) {
  std::map<std::string, size_t> index_of;
  for (size_t index = 0; index < tokens.size(); ++index) {
    index_of[tokens[index]["content"]] = index;
  }
  const auto add = [&](const Json& token, bool hides) {
    const auto [found, is_new] = index_of.try_emplace(token.at("content"), tokens.size());
    if (is_new) tokens.push_back(token);
    if (hides) tokens[found->second]["special"] = true;
  };
  for (const auto& [id, token] : settings.added_tokens) {
    add(token, token.at("special"));
  }
  // Qwen2's class makes plain special tokens of all that the settings declare.
  const bool is_qwen2 = settings.tokenizer_class == TokenizerClass::qwen2;
  const auto declared = [&](const Json& token) {
    return is_qwen2 ? special_token(token.at("content").get<std::string>()) : token;
  };
  for (const Json& token : settings.named_tokens) {
    add(declared(token), settings.tokenizer_class != TokenizerClass::generic);
  }
  for (const Json& token : settings.extra_tokens) {
    add(declared(token), is_qwen2);
  }
  return tokens;
}

std::vector<AddedToken> list_added_tokens(const TokenizerSettings& settings, const Json& tokens) {
  std::set<std::string> declared;
  for (const Json& token : settings.named_tokens) {
    declared.insert(token.at("content").get<std::string>());
  }
  for (const Json& token : settings.extra_tokens) {
    declared.insert(token.at("content").get<std::string>());
  }
  std::vector<AddedToken> list;
  for (const Json& token : tokens) {
    const auto& content = token.at("content").get_ref<const std::string&>();
    if (content.empty()) continue;
    list.push_back({content, token.at("special") == true || declared.contains(content)});
  }
  return list;
}

size_t size_of(const Json& text) {
  return text.get_ref<const std::string&>().size();
}

// 0 stands for no known limit, as in PipelineTraits.
size_t normalizer_shrinkage(const Json& step) {
  // At its worst, NFC turns 7 bytes (U+1FBE U+0308 U+0301) into 2.
  if (step.at("type") == "NFC") return 4;
  if (step.at("type") == "Prepend") return 1;
  const bool replaces_string = step.at("type") == "Replace" && step["pattern"].contains("String");
  return replaces_string && size_of(step["content"]) >= size_of(step["pattern"]["String"]) ? 1 : 0;
}

bool keeps_all_text(const Json& step, ByteSpelling spelling) {
  const Json& type = step.at("type");
  if (type == "Split") return step["behavior"] != "Removed";
  return type == "Digits" ||
         type == (spelling == ByteSpelling::alphabet ? "ByteLevel" : "Metaspace");
}

size_t max_shrinkage(const Json& pipeline, ByteSpelling spelling) {
  const Json& bpe = pipeline["bpe"];
  if (bpe.is_null() || spelling == ByteSpelling::none) return 0;
  const bool encodes_bytes = spelling == ByteSpelling::alphabet
                                 ? has_step(pipeline["pre_tokenizer"], "ByteLevel")
                                 : bpe["byte_fallback"].get<bool>();
  if (!encodes_bytes) return 0;
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (bpe[affix].is_string() && size_of(bpe[affix]) > 0) return 0;
  }
  for (const Json& token : pipeline["added_tokens"]) {
    if (token["lstrip"] == true || token["rstrip"] == true) return 0;
  }
  for (const Json* step : steps_of(pipeline["pre_tokenizer"])) {
    if (!keeps_all_text(*step, spelling)) return 0;
  }
  size_t shrinkage = 1;
  for (const Json* step : steps_of(pipeline["normalizer"])) {
    shrinkage *= normalizer_shrinkage(*step);
  }
  return shrinkage;
}

PipelineTraits traits_of(const Json& pipeline) {
  PipelineTraits traits;
  if (has_step(pipeline["decoder"], "ByteFallback")) traits.byte_spelling = ByteSpelling::fallback;
  if (has_step(pipeline["decoder"], "ByteLevel")) traits.byte_spelling = ByteSpelling::alphabet;
  traits.normalizes = !steps_of(pipeline["normalizer"]).empty();
  traits.folds = std::ranges::any_of(steps_of(pipeline["normalizer"]), [](const Json* step) {
    return normalizer_shrinkage(*step) == 0;
  });
  traits.max_shrinkage = max_shrinkage(pipeline, traits.byte_spelling);
  for (const Json& token : pipeline["added_tokens"]) {
    // A normalizer may turn each space in a token into a word mark, and put one in front.
    const size_t size = size_of(token["content"]);
    const size_t matched = traits.normalizes && token["normalized"] == true ? 3 * (size + 1) : size;
    traits.longest_added_token_bytes = std::max(traits.longest_added_token_bytes, matched);
  }
  return traits;
}

}  // namespace

bool has_tokenizer(const std::filesystem::path& folder) {
  if (gguf::is_model_file(folder)) return has_model_file(folder / "tokenizer.json");
  std::error_code unreadable;
  return exists(find_tokenizer_file(folder), unreadable);
}

std::filesystem::path find_tokenizer_file(const std::filesystem::path& folder) {
  std::filesystem::path usual = folder / "tokenizer.json";
  std::error_code unreadable;
  return exists(usual, unreadable) ? usual : find_tiktoken_file(folder).value_or(usual);
}

std::string read_tokenizer_json(const std::filesystem::path& file) {
  return file.filename() == "tokenizer.json" ? read_model_text(file) : convert_tiktoken(file);
}

Tokenizer::Tokenizer(const std::filesystem::path& folder) : origin_(find_tokenizer_file(folder)) {
  if (!has_tokenizer(folder)) {
    throw InputError(
        "{}: no such file, and text needs it. Copy it from the model's repository, have "
        "transformers' save_pretrained write it, or give token ids in place of text",
        origin_);
  }
  constexpr std::string_view damaged = "is damaged or is no tokenizer, so download it again";
  BridgeTokenizer* loaded = nullptr;
  take_output(bridge_tokenizer_new(bridge_text(read_tokenizer_json(origin_)), &loaded), origin_,
              damaged);
  handle_.reset(loaded, bridge_tokenizer_free);

  const std::string saved = take_output(bridge_tokenizer_pipeline(loaded), origin_, damaged);
  const TokenizerSettings settings(folder);
  Json pipeline = parse_json(saved, origin_);
  Json& tokens = pipeline["added_tokens"];
  tokens = merge_added_tokens(settings, std::move(tokens));
  added_tokens_ =
      std::make_shared<const std::vector<AddedToken>>(list_added_tokens(settings, tokens));
  take_output(bridge_tokenizer_add_tokens(loaded, bridge_text(tokens.dump()),
                                          settings.flag("split_special_tokens", false)),
              origin_, "does not fit tokenizer_config.json");
  const PipelineTraits traits = traits_of(pipeline);
  byte_spelling_ = traits.byte_spelling;
  folds_text_ = traits.folds;
  find_token_bound(traits);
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
