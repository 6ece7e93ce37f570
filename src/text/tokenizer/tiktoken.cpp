#include "text/tokenizer/tiktoken.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/error.h"
#include "formats/gguf/pre_tokenizers.h"
#include "formats/json/json_member.h"
#include "formats/tiktoken_file.h"
#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/settings.h"

namespace shardlm {
namespace {

// Each id that no token has gets a stand-in, so a wild one must not fill the memory.
constexpr size_t most_added_ids = 65'536;

// Any two tokens may join into a third, and the lowest rank joins first. It keeps its keys sorted,
// as a Json would take quadratic time for so many.
nlohmann::json bpe_by_ranks(const std::vector<std::string>& tokens) {
  std::unordered_map<std::string_view, size_t> ranks;
  for (const std::string& token : tokens)
    ranks.emplace(token, ranks.size());
  nlohmann::json vocabulary = nlohmann::json::object();
  std::vector<std::array<std::string, 2>> merges;
  for (const std::string_view token : tokens) {
    vocabulary[spell_in_alphabet(token)] = ranks.at(token);
    std::vector<std::array<size_t, 2>> pairs;
    for (size_t cut = 1; cut < token.size(); ++cut) {
      const auto start = ranks.find(token.substr(0, cut));
      const auto rest = ranks.find(token.substr(cut));
      if (start != ranks.end() && rest != ranks.end())
        pairs.push_back({start->second, rest->second});
    }
    std::ranges::sort(pairs);
    for (const auto& [start, rest] : pairs)
      merges.push_back({spell_in_alphabet(tokens[start]), spell_in_alphabet(tokens[rest])});
  }
  return {{"type", "BPE"},
          {"ignore_merges", true},
          {"vocab", std::move(vocabulary)},
          {"merges", merges}};
}

// The file has no special tokens. Those that the settings number keep their ids, and the rest
// follow.
class TokenAdder {
 public:
  TokenAdder(const std::vector<std::string>& tokens, const TokenizerSettings& settings)
      : settings_(settings), next_id_(tokens.size()) {
    for (const std::string& token : tokens)
      ids_.emplace(spell_in_alphabet(token), ids_.size());
    for (const auto& [id, token] : settings.added_tokens) {
      if (id > tokens.size() + most_added_ids) misplaced(id, token);
      while (next_id_ < id)
        add(special_token(fmt::format("<|reserved_token_{}|>", next_id_)));
      if (add(token) != id) misplaced(id, token);
    }
    for (const Json& token : settings.extra_tokens)
      add(token);
    for (const Json& token : settings.named_tokens)
      add(token);
  }

  const Json& added() const { return added_; }

  // What goes around a plain prompt.
  Json post_processor() const {
    Json single = Json::array();
    Json specials = Json::object();
    const auto put = [&](const char* name, const char* flag) {
      const std::string* token =
          find_string(member_or_null(settings_.named_tokens, name), "content");
      if (token == nullptr || token->empty() || !settings_.flag(flag, false)) return;
      single.push_back({{"SpecialToken", {{"id", *token}, {"type_id", 0}}}});
      specials[*token] = {{"id", *token}, {"ids", {ids_.at(*token)}}, {"tokens", {*token}}};
    };
    put("bos_token", "add_bos_token");
    single.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
    put("eos_token", "add_eos_token");
    Json pair = single;
    pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
    return {{"type", "TemplateProcessing"},
            {"single", single},
            {"pair", pair},
            {"special_tokens", specials}};
  }

 private:
  size_t add(Json token) {
    if (token.at("content").get_ref<const std::string&>().empty()) return next_id_;
    const auto [entry, is_new] = ids_.try_emplace(token.at("content"), next_id_);
    if (is_new) {
      token["id"] = next_id_++;
      added_.push_back(std::move(token));
    }
    return entry->second;
  }

  [[noreturn]] void misplaced(uint32_t id, const Json& token) const {
    throw InputError(
        "{}: gives the token {:.100} the id {}, which does not fit tiktoken's file beside it. "
        "Download both again",
        settings_.origin, token.at("content").dump(), id);
  }

  const TokenizerSettings& settings_;
  std::unordered_map<std::string, size_t> ids_;
  size_t next_id_;
  Json added_ = Json::array();
};

// The file has no pattern for words. transformers takes Llama 3's for any model, but that would cut
// a Qwen's Hindi or Thai at each vowel sign.
gguf::PreTokenizer way_of(TokenizerClass kind) {
  const bool is_qwen = kind == TokenizerClass::qwen2 || kind == TokenizerClass::qwen3_5;
  if (!is_qwen) return {.patterns = {gguf::llama3_pattern}};
  const std::string_view name = kind == TokenizerClass::qwen2 ? "qwen2" : "qwen35";
  return *std::ranges::find(gguf::known_pre_tokenizers(), name,
                            [](const gguf::PreTokenizer& way) { return way.names.front(); });
}

}  // namespace

std::string convert_tiktoken(const std::filesystem::path& file) {
  const std::vector<std::string> tokens = read_tiktoken_file(file);
  const TokenizerSettings settings(file.parent_path());
  const TokenAdder adder(tokens, settings);
  Json steps = gguf::byte_level_steps(way_of(settings.tokenizer_class));
  steps["post_processor"] = adder.post_processor();
  steps["added_tokens"] = adder.added();
  return fmt::format(R"({{"version":"1.0","model":{},{})", bpe_by_ranks(tokens).dump(),
                     steps.dump().substr(1));
}

}  // namespace shardlm
