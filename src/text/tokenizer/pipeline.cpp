#include "text/tokenizer/pipeline.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "text/tokenizer/settings.h"

namespace shardlm {
namespace {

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
  for (const Json& token : settings.added_tokens) {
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

Pipeline read_pipeline(const std::filesystem::path& folder, std::string_view saved_json) {
  const TokenizerSettings settings(folder);
  Json pipeline = parse_json(saved_json, (folder / "tokenizer.json").string());
  pipeline["added_tokens"] = merge_added_tokens(settings, std::move(pipeline["added_tokens"]));
  return {.added_tokens_json = pipeline["added_tokens"].dump(),
          .added_tokens = list_added_tokens(settings, pipeline["added_tokens"]),
          .split_special_tokens = settings.flag("split_special_tokens", false),
          .traits = traits_of(pipeline)};
}

}  // namespace shardlm
