#include "formats/embedding_recipe.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/gguf/model_file.h"
#include "formats/hub/cache.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr const char* model_settings_name = "config_sentence_transformers.json";
constexpr const char* input_settings_name = "sentence_bert_config.json";

struct PoolingName {
  Pooling pooling;
  std::string_view mode;
  // Older files have a flag for each, and take them in this order.
  std::string_view flag;
};

constexpr auto pooling_names = std::to_array<PoolingName>({
    {Pooling::first, "cls", "pooling_mode_cls_token"},
    {Pooling::max, "max", "pooling_mode_max_tokens"},
    {Pooling::mean, "mean", "pooling_mode_mean_tokens"},
    {Pooling::sum_over_root, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {Pooling::weighted_mean, "weightedmean", "pooling_mode_weightedmean_tokens"},
    {Pooling::last, "lasttoken", "pooling_mode_lasttoken"},
});

struct SentenceModule {
  // The last part of its class's name.
  std::string kind;
  std::string config_path;
};

std::vector<SentenceModule> read_sentence_modules(const fs::path& folder) {
  const fs::path path = folder / sentence_modules_name;
  if (!has_entry(path)) return {};
  const Json list = read_json_file(path);
  if (!list.is_array()) throw InputError("{}: must be a list of modules", path.string());
  std::vector<SentenceModule> modules;
  for (const Json& item : list) {
    const JsonObject module = JsonObject::parse(item.dump(), path.string());
    const auto type = module.get<std::string>("type");
    const std::string config =
        fs::path(module.find<std::string>("path").value_or("")) / "config.json";
    if (!is_inner_path(config)) module.refuse("path", "that is not in the model's folder");
    modules.push_back({type.substr(type.rfind('.') + 1), config});
  }
  return modules;
}

std::vector<Pooling> read_poolings(const JsonObject& config) {
  constexpr std::string_view key = "pooling_mode";
  std::vector<Pooling> poolings;
  if (!config.has(key)) {
    for (const PoolingName& name : pooling_names) {
      if (config.find<bool>(name.flag).value_or(false)) poolings.push_back(name.pooling);
    }
    return poolings.empty() ? std::vector{Pooling::mean} : poolings;
  }
  for (const std::string& mode : config.is_list(key) ? config.get<std::vector<std::string>>(key)
                                                     : std::vector{config.get<std::string>(key)}) {
    const auto* name = std::ranges::find(pooling_names, mode, &PoolingName::mode);
    if (name == pooling_names.end()) config.refuse(key, "that pooling is not known");
    poolings.push_back(name->pooling);
  }
  if (poolings.empty()) config.fail(key, "is empty");
  return poolings;
}

void read_model_settings(const JsonObject& settings, EmbeddingRecipe& recipe) {
  if (const auto name = settings.find<std::string>("default_prompt_name")) {
    recipe.prompt = settings.get<JsonObject>("prompts").get<std::string>(*name);
  }
  recipe.dimensions = settings.find<int64_t>("truncate_dim", {1, INT32_MAX});
}

void read_input_settings(const JsonObject& settings, EmbeddingRecipe& recipe) {
  for (const std::string_view key : {"do_lower_case", "processing_kwargs"}) {
    if (settings.is_set(key)) settings.refuse(key, "that is not supported");
  }
  recipe.max_tokens = settings.find<int64_t>("max_seq_length", {1, INT64_MAX});
  const auto modalities = settings.find<JsonObject>("modality_config");
  recipe.uses_chat_template = modalities && modalities->has("message");
}

// llama.cpp's server gives vectors of length one.
std::optional<EmbeddingRecipe> read_gguf_recipe(const fs::path& model) {
  const JsonObject metadata = gguf::ModelFile(model).metadata();
  const std::string key = metadata.get<std::string>("general.architecture") + ".pooling_type";
  const int64_t type = metadata.find<int64_t>(key).value_or(0);
  // The others are for no pooling, and for rerankers.
  if (type < 1 || type > 3) return std::nullopt;
  return EmbeddingRecipe{{std::array{Pooling::mean, Pooling::first, Pooling::last}.at(type - 1)},
                         /*normalizes=*/true};
}

}  // namespace

std::vector<std::string> list_recipe_files(const fs::path& folder) {
  for (const SentenceModule& module : read_sentence_modules(folder)) {
    if (module.kind == "Pooling")
      return {module.config_path, model_settings_name, input_settings_name};
  }
  return {};
}

std::optional<EmbeddingRecipe> read_embedding_recipe(const fs::path& model) {
  if (gguf::is_model_file(model)) return read_gguf_recipe(model);
  const std::vector<SentenceModule> modules = read_sentence_modules(model);
  if (std::ranges::count(modules, "Pooling", &SentenceModule::kind) == 0) return std::nullopt;
  constexpr std::array known{"Transformer", "Pooling", "Normalize"};
  for (size_t index = 0; index < modules.size(); ++index) {
    if (index < known.size() && modules[index].kind == known.at(index)) continue;
    throw InputError(
        "{}: module {} is {}, but only a Transformer, a Pooling and a Normalize are supported, in "
        "that order",
        (model / sentence_modules_name).string(), index, printable(modules[index].kind));
  }

  const JsonObject pooling = JsonObject::read(model / modules.at(1).config_path);
  EmbeddingRecipe recipe{read_poolings(pooling), modules.size() == known.size()};
  if (has_entry(model / model_settings_name)) {
    read_model_settings(JsonObject::read(model / model_settings_name), recipe);
  }
  if (has_entry(model / input_settings_name)) {
    read_input_settings(JsonObject::read(model / input_settings_name), recipe);
  }
  if (!recipe.prompt.empty() && !pooling.find<bool>("include_prompt").value_or(true) &&
      recipe.poolings != std::vector{Pooling::last}) {
    pooling.refuse("include_prompt",
                   "leaving a default prompt out of the pooling is not supported");
  }
  return recipe;
}

}  // namespace shardlm
