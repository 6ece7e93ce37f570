#include "text/gguf_text.h"

#include <algorithm>
#include <unordered_map>

#include "formats/chat_template_file.h"
#include "formats/gguf/pre_tokenizers.h"
#include "formats/gguf/vocabulary.h"
#include "formats/json/json_member.h"
#include "text/tokenizer/settings.h"

namespace shardlm {
namespace {

using gguf::TokenType;

// Each step of a pre-tokenizer, as the pattern by which it cuts.
std::vector<std::string_view> patterns_of(const Json& stage) {
  const Json& steps = member_or_null(stage, "pretokenizers");
  std::vector<std::string_view> patterns;
  const auto add = [&](const Json& step) {
    const Json& type = member_or_null(step, "type");
    if (type == "ByteLevel") {
      if (member_or_null(step, "use_regex") != false) patterns.push_back(gguf::gpt2_pattern);
    } else if (type == "Digits" && member_or_null(step, "individual_digits") == true) {
      patterns.push_back(gguf::digit_pattern);
    } else {
      const std::string* pattern = find_string(member_or_null(step, "pattern"), "Regex");
      patterns.emplace_back(pattern == nullptr ? std::string_view() : *pattern);
    }
  };
  if (steps.is_array()) {
    std::ranges::for_each(steps, add);
  } else {
    add(stage);
  }
  return patterns;
}

class VocabularyWriter {
 public:
  VocabularyWriter(const TextFiles& files, const Tokenizer& tokenizer, int64_t size)
      : origin_(find_tokenizer_file(files.tokenizer_folder)),
        saved_(parse_json(read_tokenizer_json(origin_), origin_.string())),
        model_(saved_.at("model")),
        settings_(files.settings_folder),
        tokenizer_(tokenizer),
        tokens_(size),
        types_(size, static_cast<int32_t>(TokenType::unused)),
        spells_bytes_(member_or_null(model_, "byte_fallback") == true) {
    if (!model_.contains("merges")) refuse("only a BPE tokenizer can be exported");
    for (int64_t id = 0; id < size; ++id) {
      tokens_[id] = fmt::format("[PAD{}]", id);
    }
    for (const auto& [token, id] : model_.at("vocab").items()) {
      const bool is_byte = spells_bytes_ && token.size() == 6 && token.starts_with("<0x");
      enter(token, id, is_byte ? TokenType::byte : TokenType::normal);
    }
    for (const AddedToken& token : tokenizer.added_tokens()) {
      enter_added(token);
    }
  }

  void write(const std::optional<std::string>& chat_template, gguf::HeaderWriter& header) {
    if (!spells_bytes_) {
      write_merges(header);
    } else if (ids_.contains("<|turn>") && !adds_space()) {
      write_gemma4(header);
    } else {
      write_scores(header);
    }
    header.add_list("tokenizer.ggml.tokens", tokens_);
    header.add_list("tokenizer.ggml.token_type", types_);

    const std::vector<int32_t> bare = tokenizer_.encode("a", /*add_special_tokens=*/false);
    const std::vector<int32_t> whole = tokenizer_.encode("a", /*add_special_tokens=*/true);
    const auto inner = std::ranges::search(whole, bare);
    const bool adds_bos = inner.begin() != whole.begin();
    // llama.cpp would add it to a chat too, where the model has not learned it.
    const bool chats_have_bos =
        !chat_template ||
        gguf::mentions_bos(*chat_template, tokenizer_.decode_with_special_tokens(
                                               std::span(whole).first(adds_bos ? 1 : 0)));
    header.add_flag("tokenizer.ggml.add_bos_token", adds_bos && chats_have_bos);
    header.add_flag("tokenizer.ggml.add_eos_token", inner.end() != whole.end());
    add_id(header, "bos", adds_bos ? whole.front() : named_id("bos_token"));
    add_id(header, "unknown", named_id("unk_token"));
    add_id(header, "padding", named_id("pad_token"));
  }

  void write_ends(std::vector<int32_t> ends, gguf::HeaderWriter& header) const {
    std::erase_if(ends, [&](int32_t id) { return id >= std::ssize(tokens_); });
    if (ends.empty()) return;
    header.add_list("tokenizer.ggml.eos_token_ids", ends);
    // A template gets this one as its eos_token.
    const int32_t eos = named_id("eos_token").value_or(ends.front());
    add_id(header, "eos", eos);
    // llama.cpp has two more keys, and finds the usual ends without them.
    std::erase(ends, eos);
    std::ranges::stable_partition(ends,
                                  [&](int32_t id) { return !gguf::is_usual_end(tokens_[id]); });
    if (!ends.empty()) add_id(header, "eot", ends[0]);
    if (ends.size() > 1) add_id(header, "eom", ends[1]);
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const {
    throw InputError("{}: {}", origin_.string(), reason);
  }

  void enter(const std::string& token, int64_t id, TokenType type) {
    ids_[token] = id;
    // The model can neither read nor write such a token. Gemma 3 has one for images.
    if (id >= std::ssize(tokens_)) return;
    tokens_[id] = token;
    types_[id] = static_cast<int32_t>(type);
  }

  // llama.cpp prints a user-defined token as it is spelled, word marks and all.
  void enter_added(const AddedToken& token) {
    std::string spelling = token.content;
    if (spells_bytes_ && !token.is_special && spelling.find(gguf::word_mark) != std::string::npos) {
      if (ids_.contains(spelling)) return;
      for (size_t at = 0; (at = spelling.find(gguf::word_mark)) != std::string::npos;) {
        spelling.replace(at, gguf::word_mark.size(), " ");
      }
    }
    enter(spelling, added_id(token.content),
          token.is_special ? TokenType::control : TokenType::user_defined);
  }

  int64_t added_id(const std::string& content) const {
    if (const auto known = ids_.find(content); known != ids_.end()) return known->second;
    const std::vector<int32_t> ids = tokenizer_.encode(content, /*add_special_tokens=*/false);
    if (ids.size() != 1) refuse(fmt::format("the added token {} has no id", printable(content)));
    return ids.front();
  }

  std::optional<int32_t> named_id(const char* name) const {
    const std::string* content =
        find_string(member_or_null(settings_.named_tokens, name), "content");
    const auto found = content == nullptr ? ids_.end() : ids_.find(*content);
    if (found == ids_.end() || found->second >= std::ssize(tokens_)) return std::nullopt;
    return static_cast<int32_t>(found->second);
  }

  static void add_id(gguf::HeaderWriter& header, std::string_view role, std::optional<int32_t> id) {
    if (id) header.add_u32(fmt::format("tokenizer.ggml.{}_token_id", role), *id);
  }

  // Each as its two parts, with a space between them.
  std::vector<std::string> merges() const {
    std::vector<std::string> pairs;
    for (const Json& merge : model_.at("merges")) {
      pairs.push_back(merge.is_string()
                          ? merge.get<std::string>()
                          : merge[0].get<std::string>() + ' ' + merge[1].get<std::string>());
    }
    return pairs;
  }

  void write_merges(gguf::HeaderWriter& header) const {
    const auto patterns = patterns_of(member_or_null(saved_, "pre_tokenizer"));
    const bool ignores_merges = member_or_null(model_, "ignore_merges") == true;
    const gguf::PreTokenizer* best = nullptr;
    for (const gguf::PreTokenizer& known : gguf::known_pre_tokenizers()) {
      if (known.patterns != patterns) continue;
      if (best == nullptr || known.ignores_merges == ignores_merges) best = &known;
    }
    if (best == nullptr)
      refuse("GGUF has no name that we know for its way of cutting text into words");
    header.add_text("tokenizer.ggml.model", "gpt2");
    header.add_text("tokenizer.ggml.pre", best->names.front());
    header.add_list("tokenizer.ggml.merges", merges());
  }

  bool adds_space() const {
    const int32_t first = tokenizer_.encode("a", /*add_special_tokens=*/false).at(0);
    return tokenizer_.token_bytes(first, false).starts_with(' ');
  }

  // SentencePiece's pieces, joined by the ranks of their merges.
  void write_gemma4(gguf::HeaderWriter& header) {
    for (size_t id = 0; id < tokens_.size(); ++id) {
      if (!gguf::is_shown_by_gemma4(tokens_[id])) continue;
      types_[id] = static_cast<int32_t>(TokenType::user_defined);
    }
    header.add_text("tokenizer.ggml.model", "gemma4");
    header.add_list("tokenizer.ggml.merges", merges());
    header.add_flag("tokenizer.ggml.add_space_prefix", false);
  }

  // The earlier a piece's first merge, the higher its score.
  void write_scores(gguf::HeaderWriter& header) {
    const std::vector<std::string> pairs = merges();
    std::vector<float> scores(tokens_.size(), -static_cast<float>(pairs.size()));
    for (size_t rank = pairs.size(); rank-- > 0;) {
      std::string piece = pairs[rank];
      const auto found = ids_.find(piece.erase(piece.find(' ', 1), 1));
      if (found != ids_.end() && found->second < std::ssize(scores)) {
        scores[found->second] = -static_cast<float>(rank);
      }
    }
    if (const auto unknown = named_id("unk_token")) {
      types_[*unknown] = static_cast<int32_t>(TokenType::unknown);
    }
    header.add_text("tokenizer.ggml.model", "llama");
    header.add_text("tokenizer.ggml.pre", "default");
    header.add_list("tokenizer.ggml.scores", scores);
    header.add_flag("tokenizer.ggml.add_space_prefix", adds_space());
  }

  std::filesystem::path origin_;
  Json saved_;
  const Json& model_;
  TokenizerSettings settings_;
  const Tokenizer& tokenizer_;
  std::vector<std::string> tokens_;
  std::vector<int32_t> types_;
  std::unordered_map<std::string, int64_t> ids_;
  // As SentencePiece does.
  bool spells_bytes_;
};

void add_sampling(const GenerationConfig& config, gguf::HeaderWriter& header) {
  if (config.repetition_penalty != 1) {
    header.add_f32("general.sampling.penalty_repeat", config.repetition_penalty);
  }
  if (!config.do_sample) return;
  header.add_f32("general.sampling.temp", config.temperature);
  header.add_i32("general.sampling.top_k", config.top_k);
  header.add_f32("general.sampling.top_p", config.top_p);
  header.add_f32("general.sampling.min_p", config.min_p);
}

}  // namespace

void add_gguf_text(const TextFiles& files, const Tokenizer& tokenizer,
                   const ReplyDefaults& defaults, int64_t size, gguf::HeaderWriter& header) {
  VocabularyWriter vocabulary(files, tokenizer, size);
  std::optional<std::string> chat_template;
  if (const auto file = files.find_template()) chat_template = read_chat_template(*file);
  vocabulary.write(chat_template, header);
  vocabulary.write_ends(defaults.eos_ids, header);
  if (chat_template) header.add_text(gguf::template_key, *chat_template);
  add_sampling(defaults, header);
}

void check_gguf_tokenizer(const Tokenizer& tokenizer, const std::filesystem::path& file) {
  constexpr std::string_view sample =
      "It's 12345.6 km to K\xC3\xB6ln, isn't it?\n\n    YES:  f(x_1) = \xE4\xB8\xAD\xE6\x96\x87 "
      "\xEF\xAC\x81ne \xF0\x9F\x99\x82\tok";
  if (Tokenizer(file).encode(sample, false) == tokenizer.encode(sample, false)) return;
  throw InputError(
      "this model's tokenizer has steps that a GGUF file cannot describe, so llama.cpp would read "
      "text differently");
}

}  // namespace shardlm
