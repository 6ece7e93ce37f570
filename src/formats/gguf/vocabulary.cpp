#include "formats/gguf/vocabulary.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_map>

#include "formats/gguf/pre_tokenizers.h"

namespace shardlm::gguf {
namespace {

constexpr std::string_view model_key = "tokenizer.ggml.model";
constexpr std::string_view tokens_key = "tokenizer.ggml.tokens";
// Finding a piece's merges takes time quadratic in its length.
constexpr size_t most_piece_bytes = 256;

constexpr auto usual_ends = std::to_array<std::string_view>(
    {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>",
     "<end_of_turn>", "<eos>", "</s>", "<turn|>", "<|tool_response>"});
constexpr auto shown_by_gemma4 =
    std::to_array<std::string_view>({"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
                                     "<|tool_response>", "<tool_response|>", R"(<|"|>)"});

std::string dump_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

class Vocabulary {
 public:
  explicit Vocabulary(const Header& header)
      : metadata_(header.metadata()),
        tokens_(header.strings(tokens_key)),
        types_(header.numbers("tokenizer.ggml.token_type")) {
    if (types_.empty()) types_.assign(tokens_.size(), static_cast<double>(TokenType::normal));
    if (types_.size() != tokens_.size()) {
      metadata_.fail("tokenizer.ggml.token_type", "does not have an entry for each token");
    }
    // Some files have these as plain pieces, and llama.cpp mends that. Some vocabularies really
    // have such a piece as </s>.
    for (int64_t id = 0; id < size(); ++id) {
      const bool is_end = is_usual_end(tokens_[id]) && (tokens_[id] != "</s>" || id == find("eos"));
      if (is_end || is_shown_by_gemma4(tokens_[id])) {
        types_[id] = static_cast<double>(TokenType::control);
      }
    }
  }

  int64_t size() const { return std::ssize(tokens_); }
  std::string_view operator[](int64_t id) const { return tokens_[id]; }
  bool has_type(int64_t id, TokenType type) const {
    return types_[id] == static_cast<double>(type);
  }
  bool is_special(int64_t id) const {
    return has_type(id, TokenType::control) || has_type(id, TokenType::unknown);
  }

  // As llama.cpp does, it takes an id that names no token for none.
  std::optional<int64_t> find(std::string_view role) const {
    auto id = metadata_.find<int64_t>(fmt::format("tokenizer.ggml.{}_token_id", role));
    if (!id && metadata_.find<std::string>(model_key) == "llama") {
      constexpr std::array<std::string_view, 3> first_roles{"unknown", "bos", "eos"};
      const auto* usual = std::ranges::find(first_roles, role);
      if (usual != first_roles.end()) id = usual - first_roles.begin();
    }
    return id && Range{0, size()}.contains(*id) ? id : std::nullopt;
  }

 private:
  const JsonObject& metadata_;
  std::vector<std::string> tokens_;
  std::vector<double> types_;
};

using Merge = std::array<std::string, 2>;

std::vector<Merge> read_merges(const Header& header) {
  constexpr std::string_view key = "tokenizer.ggml.merges";
  std::vector<Merge> merges;
  for (const std::string& merge : header.strings(key)) {
    const size_t space = merge.find(' ', 1);
    if (space == std::string::npos) header.metadata().fail(key, "has an entry that is not a pair");
    merges.push_back({merge.substr(0, space), merge.substr(space + 1)});
  }
  return merges;
}

// SentencePiece joins the two neighbours whose piece has the highest score.
std::vector<Merge> merges_by_score(const Header& header, const Vocabulary& vocabulary) {
  constexpr std::string_view key = "tokenizer.ggml.scores";
  const std::vector<double> scores = header.numbers(key);
  if (std::ssize(scores) < vocabulary.size()) {
    header.metadata().fail(key, "does not have an entry for each token");
  }
  std::unordered_map<std::string_view, int64_t> ids;
  std::vector<int64_t> pieces;
  for (int64_t id = 0; id < vocabulary.size(); ++id) {
    if (!vocabulary.has_type(id, TokenType::normal)) continue;
    if (vocabulary[id].size() > most_piece_bytes) {
      header.metadata().fail(tokens_key,
                             fmt::format("has a piece of over {} bytes", most_piece_bytes));
    }
    if (ids.emplace(vocabulary[id], id).second) pieces.push_back(id);
  }
  std::ranges::stable_sort(pieces, std::greater(), [&](int64_t id) { return scores[id]; });
  std::vector<Merge> merges;
  for (const int64_t id : pieces) {
    const std::string_view piece = vocabulary[id];
    // Of equal scores the leftmost wins, which within a run of one character has the longer start.
    for (size_t cut = piece.size(); cut-- > 1;) {
      const std::string_view start = piece.substr(0, cut);
      const std::string_view rest = piece.substr(cut);
      if (ids.contains(start) && ids.contains(rest))
        merges.push_back({std::string(start), std::string(rest)});
    }
  }
  return merges;
}

const PreTokenizer& find_pre_tokenizer(const JsonObject& metadata) {
  constexpr std::string_view key = "tokenizer.ggml.pre";
  const auto name = metadata.find<std::string>(key).value_or("");
  for (const PreTokenizer& known : known_pre_tokenizers()) {
    if (std::ranges::count(known.names, name) > 0) return known;
  }
  metadata.refuse(key, name.empty() || name == "default"
                           ? "text cannot be cut into words without it; convert the model again "
                             "with a newer llama.cpp"
                           : "that way of cutting text into words is not supported");
}

bool is_byte_level(const JsonObject& metadata) {
  return metadata.find<std::string>(model_key) == "gpt2" &&
         metadata.find<std::string>("tokenizer.ggml.pre") != "gemma4";
}

bool usually_adds_bos(const JsonObject& metadata) {
  return !is_byte_level(metadata) || find_pre_tokenizer(metadata).adds_bos;
}

Json sentence_piece_steps(bool adds_space) {
  const auto replace = [](std::string_view from, std::string_view to) {
    return Json{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
  };
  Json before = Json::array({replace(" ", word_mark)});
  Json after =
      Json::array({replace(word_mark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  if (adds_space) {
    before.insert(before.begin(), Json{{"type", "Prepend"}, {"prepend", word_mark}});
    after.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  return {{"normalizer", {{"type", "Sequence"}, {"normalizers", before}}},
          {"pre_tokenizer", nullptr},
          {"decoder", {{"type", "Sequence"}, {"decoders", after}}}};
}

// What goes around a plain prompt.
Json post_processor(const JsonObject& metadata, const Vocabulary& vocabulary) {
  Json single = Json::array();
  Json specials = Json::object();
  const auto add = [&](std::string_view role, bool usually) {
    const auto id = vocabulary.find(role);
    const auto adds = metadata.find<bool>(fmt::format("tokenizer.ggml.add_{}_token", role));
    if (!id || !adds.value_or(usually)) return;
    const std::string_view token = vocabulary[*id];
    single.push_back({{"SpecialToken", {{"id", token}, {"type_id", 0}}}});
    specials[token] = {{"id", token}, {"ids", {*id}}, {"tokens", {token}}};
  };
  add("bos", usually_adds_bos(metadata));
  single.push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
  add("eos", false);
  Json pair = single;
  pair.push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return {{"type", "TemplateProcessing"},
          {"single", single},
          {"pair", pair},
          {"special_tokens", specials}};
}

Json added_tokens(const Vocabulary& vocabulary) {
  Json added = Json::array();
  for (int64_t id = 0; id < vocabulary.size(); ++id) {
    if (!vocabulary.is_special(id) && !vocabulary.has_type(id, TokenType::user_defined)) continue;
    added.push_back({{"id", id},
                     {"content", vocabulary[id]},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false},
                     {"special", vocabulary.is_special(id)}});
  }
  return added;
}

// It keeps its keys sorted, as a Json would take quadratic time for so many.
nlohmann::json bpe_model(const Vocabulary& vocabulary, const std::vector<Merge>& merges) {
  nlohmann::json ids = nlohmann::json::object();
  for (int64_t id = 0; id < vocabulary.size(); ++id) {
    // These only pad the embedding.
    const bool pads =
        vocabulary.has_type(id, TokenType::unused) && vocabulary[id].starts_with("[PAD");
    if (!pads) ids[vocabulary[id]] = id;
  }
  return {{"type", "BPE"}, {"vocab", std::move(ids)}, {"merges", merges}};
}

}  // namespace

bool is_usual_end(std::string_view token) {
  return std::ranges::count(usual_ends, token) > 0;
}

bool is_shown_by_gemma4(std::string_view token) {
  return std::ranges::count(shown_by_gemma4, token) > 0;
}

bool has_vocabulary(const Header& header) {
  return header.metadata().has(tokens_key);
}

std::string read_tokenizer(const Header& header) {
  const JsonObject& metadata = header.metadata();
  const Vocabulary vocabulary(header);
  const auto kind = metadata.get<std::string>(model_key);
  const bool has_scores = kind == "llama";
  if (!has_scores && kind != "gpt2" && kind != "gemma4") {
    metadata.refuse(model_key, "only gpt2, llama and gemma4 are supported");
  }
  nlohmann::json model =
      bpe_model(vocabulary, has_scores ? merges_by_score(header, vocabulary) : read_merges(header));

  Json steps;
  if (!is_byte_level(metadata)) {
    steps = sentence_piece_steps(
        metadata.find<bool>("tokenizer.ggml.add_space_prefix").value_or(has_scores));
    model["byte_fallback"] = true;
    if (const auto unknown = vocabulary.find("unknown")) model["unk_token"] = vocabulary[*unknown];
  } else {
    const PreTokenizer& way = find_pre_tokenizer(metadata);
    steps = byte_level_steps(way);
    model["ignore_merges"] = way.ignores_merges;
  }
  steps["post_processor"] = post_processor(metadata, vocabulary);
  steps["added_tokens"] = added_tokens(vocabulary);
  return fmt::format(R"({{"version":"1.0","model":{},{})",
                     model.dump(-1, ' ', false, Json::error_handler_t::replace),
                     dump_text(steps).substr(1));
}

Json read_tokenizer_config(const Header& header) {
  const Vocabulary vocabulary(header);
  // With a family's own class, transformers would put in steps of its own.
  Json config{{"tokenizer_class", "PreTrainedTokenizerFast"}};
  for (const auto& [key, role] : {std::pair{"bos_token", "bos"},
                                  {"eos_token", "eos"},
                                  {"unk_token", "unknown"},
                                  {"pad_token", "padding"}}) {
    const auto id = vocabulary.find(role);
    config[key] = id ? Json(vocabulary[*id]) : Json();
  }
  return config;
}

bool mentions_bos(std::string_view chat_template, std::string_view bos) {
  return chat_template.find("bos_token") != std::string::npos ||
         chat_template.find(bos) != std::string::npos;
}

std::string read_template(const Header& header) {
  const JsonObject& metadata = header.metadata();
  auto text = metadata.get<std::string>(template_key);
  const Vocabulary vocabulary(header);
  const auto bos = vocabulary.find("bos");
  if (!bos || mentions_bos(text, vocabulary[*bos])) return text;
  const auto adds_bos = metadata.find<bool>("tokenizer.ggml.add_bos_token");
  if (adds_bos ? *adds_bos : usually_adds_bos(metadata)) text.insert(0, "{{ bos_token }}");
  return text;
}

Json read_generation_config(const Header& header) {
  const JsonObject& metadata = header.metadata();
  const Vocabulary vocabulary(header);
  auto ends = metadata.find<std::vector<int64_t>>("tokenizer.ggml.eos_token_ids")
                  .value_or(std::vector<int64_t>{});
  const auto add_end = [&](int64_t id) {
    if (std::ranges::count(ends, id) == 0) ends.push_back(id);
  };
  for (const std::string_view role : {"eos", "eot", "eom"}) {
    if (const auto id = vocabulary.find(role)) add_end(*id);
  }
  for (int64_t id = 0; id < vocabulary.size(); ++id) {
    if (vocabulary.is_special(id) && is_usual_end(vocabulary[id])) add_end(id);
  }

  Json config{{"eos_token_id", ends}};
  const auto key_of = [](std::string_view name) {
    return fmt::format("general.sampling.{}", name);
  };
  for (const auto& [key, name] :
       {std::pair{"temperature", "temp"}, {"top_p", "top_p"}, {"min_p", "min_p"}}) {
    if (const auto value = metadata.find<double>(key_of(name))) config[key] = *value;
  }
  if (const auto top_k = metadata.find<int64_t>(key_of("top_k"))) config["top_k"] = *top_k;
  config["do_sample"] = config.size() > 1 && config.value("temperature", 1.0) > 0;
  if (const auto penalty = metadata.find<double>(key_of("penalty_repeat"))) {
    config["repetition_penalty"] = *penalty;
  }
  return config;
}

}  // namespace shardlm::gguf
