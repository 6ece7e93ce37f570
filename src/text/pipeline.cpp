#include "text/pipeline.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "text/tokenizer_settings.h"

namespace shardlm {
namespace {

constexpr const char* word_mark = "▁";  // SentencePiece's sign for a space

constexpr const char* qwen_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Combining marks count as letters.
constexpr const char* qwen3_5_words =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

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

bool splits_at(const Json& stage, const char* words) {
  const Json pattern = {{"Regex", words}};
  return std::ranges::any_of(steps_of(stage), [&](const Json* step) {
    return step->at("type") == "Split" && step->at("pattern") == pattern;
  });
}

Json byte_level(bool add_prefix_space, bool use_regex) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", add_prefix_space},
          {"trim_offsets", true},
          {"use_regex", use_regex}};
}

Json bpe_options(bool byte_fallback) {
  const Json affix = byte_fallback ? Json() : Json("");
  return {{"dropout", nullptr},
          {"unk_token", nullptr},
          {"continuing_subword_prefix", affix},
          {"end_of_word_suffix", affix},
          {"fuse_unk", byte_fallback},
          {"byte_fallback", byte_fallback},
          {"ignore_merges", false}};
}

void use_gpt2_steps(const TokenizerSettings& settings, Json& pipeline) {
  pipeline["normalizer"] = nullptr;
  pipeline["pre_tokenizer"] = byte_level(settings.flag("add_prefix_space", false), true);
  pipeline["decoder"] = byte_level(true, true);
  pipeline["bpe"] = bpe_options(false);
}

void use_qwen_steps(const TokenizerSettings& settings, const char* words, Json& pipeline) {
  const Json split = {{"type", "Split"},
                      {"pattern", {{"Regex", words}}},
                      {"behavior", "Isolated"},
                      {"invert", false}};
  const Json bytes = byte_level(settings.flag("add_prefix_space", false), false);
  pipeline["normalizer"] = {{"type", "NFC"}};
  pipeline["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {split, bytes}}};
  pipeline["decoder"] = byte_level(true, true);
  pipeline["bpe"] = bpe_options(false);
}

Json replacement(const char* text, const char* content) {
  return {{"type", "Replace"}, {"pattern", {{"String", text}}}, {"content", content}};
}

Json sentencepiece_decoders() {
  return {replacement(word_mark, " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}};
}

void use_gemma_steps(Json& pipeline) {
  pipeline["normalizer"] = replacement(" ", word_mark);
  // transformers splits at spaces here, but the normalizer has left none.
  pipeline["pre_tokenizer"] = nullptr;
  pipeline["decoder"] = {{"type", "Sequence"}, {"decoders", sentencepiece_decoders()}};
  pipeline["bpe"] = bpe_options(true);
}

void use_llama_steps(const TokenizerSettings& settings, Json& pipeline) {
  Json decoders = sentencepiece_decoders();
  const char* scheme = "never";
  if (settings.flag("add_prefix_space", true)) {
    // "always" also puts a space after each special token.
    scheme = settings.flag("legacy", false) ? "always" : "first";
    decoders.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  pipeline["normalizer"] = nullptr;
  pipeline["pre_tokenizer"] = {{"type", "Metaspace"},
                               {"replacement", word_mark},
                               {"prepend_scheme", scheme},
                               {"split", false}};
  pipeline["decoder"] = {{"type", "Sequence"}, {"decoders", decoders}};
  pipeline["bpe"] = bpe_options(true);
}

// Some checkpoints name a class that is made for another kind of vocabulary, and would garble
// their text. transformers knows them by name; we go by the vocabulary, and keep the file's steps.
void use_class_steps(const TokenizerSettings& settings, Json& pipeline) {
  if (pipeline["bpe"].is_null()) return;
  TokenizerClass chosen = settings.tokenizer_class;
  // Qwen3.5 names Qwen2's class, whose pattern it was not trained with.
  if (chosen == TokenizerClass::qwen2 && splits_at(pipeline["pre_tokenizer"], qwen3_5_words)) {
    chosen = TokenizerClass::qwen3_5;
  }
  if (has_step(pipeline["pre_tokenizer"], "ByteLevel")) {
    if (chosen == TokenizerClass::gpt2) use_gpt2_steps(settings, pipeline);
    if (chosen == TokenizerClass::qwen2) use_qwen_steps(settings, qwen_words, pipeline);
    if (chosen == TokenizerClass::qwen3_5) use_qwen_steps(settings, qwen3_5_words, pipeline);
  } else if (chosen == TokenizerClass::gemma) {
    use_gemma_steps(pipeline);
  } else if (chosen == TokenizerClass::llama) {
    use_llama_steps(settings, pipeline);
  }
}

// The added tokens of tokenizer.json, changed and extended by the settings. Those that are new to
// the vocabulary get their ids in this order.
Json merge_added_tokens(const TokenizerSettings& settings, Json tokens) {
  std::map<std::string, size_t> index_of;
  for (size_t index = 0; index < tokens.size(); ++index) {
    index_of[tokens[index]["content"]] = index;
  }
  // Appends a token whose content is new, and returns the one with that content.
  const auto entry = [&](const Json& token) -> Json& {
    const auto [found, is_new] = index_of.try_emplace(token.at("content"), tokens.size());
    if (is_new) tokens.push_back(token);
    return tokens[found->second];
  };

  for (const Json& token : settings.added_tokens) {
    entry(token) = token;
  }
  const auto declare_special = [&](const Json& token, bool is_named) {
    Json& known = entry(token);
    if (settings.tokenizer_class == TokenizerClass::qwen2) {
      known = special_token(token.at("content").get<std::string>());
    } else if (is_named && settings.tokenizer_class != TokenizerClass::generic) {
      known["special"] = true;
    }
  };
  for (const Json& token : settings.named_tokens) {
    declare_special(token, true);
  }
  for (const Json& token : settings.extra_tokens) {
    declare_special(token, false);
  }
  return tokens;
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

Pipeline choose_pipeline(const std::filesystem::path& folder, std::string_view saved_json) {
  const TokenizerSettings settings(folder);
  Json pipeline = parse_json(saved_json, (folder / "tokenizer.json").string());
  use_class_steps(settings, pipeline);
  pipeline["added_tokens"] = merge_added_tokens(settings, std::move(pipeline["added_tokens"]));
  return {.json = pipeline.dump(),
          .split_special_tokens = settings.flag("split_special_tokens", false),
          .traits = traits_of(pipeline)};
}

}  // namespace shardlm
