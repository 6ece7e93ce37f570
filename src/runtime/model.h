// Takes a model from its name to a folder, to checked files, and to a decoder on the ranks.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "formats/embedding_recipe.h"
#include "infer/tp_decoder.h"
#include "model/families/family.h"
#include "model/weights/weight_cache.h"
#include "runtime/rank.h"
#include "text/text_files.h"

namespace shardlm {

constexpr std::string_view default_model = "HuggingFaceTB/SmolLM2-135M-Instruct";

// Throws InputError unless it is a folder, or is not there yet.
void check_cache_folder(std::string_view flag, const std::filesystem::path& folder);

// Downloads what is missing, but no weights if `vet` throws for the config. It needs no MPI, and
// any number of ranks may call it at once.
std::filesystem::path model_folder(
    const std::string& model, const Console& console, ModelFiles files = ModelFiles::all,
    ModelSpec (*vet)(const std::filesystem::path&) = read_model_spec);

struct NamedFolder {
  std::string name;
  std::filesystem::path folder;
};

// Likewise for the model of that name, or else the adapter's base, or else the default model.
NamedFolder find_base_folder(const std::optional<std::string>& name,
                             const std::optional<std::string>& adapter, const Console& console,
                             ModelFiles files = ModelFiles::all);

// bf16 for a bf16 checkpoint, and f32 for any other.
WeightFormat default_format(const ModelSpec& spec);

// What was asked for. Otherwise a GGUF file's matrices keep their own formats, which this enters in
// `spec`, and it returns the commonest.
WeightFormat choose_format(std::optional<WeightFormat> asked, const std::filesystem::path& folder,
                           ModelSpec& spec);

enum class KvType { f32, bf16, q8 };

std::string_view name_of(KvType type);

// What was asked for, or else the default. Throws InputError if the device lacks it.
DType choose_kv_dtype(std::optional<KvType> asked, const ModelSpec& spec, WeightFormat format,
                      bool on_host);

int64_t count_parameters(const ModelSpec& spec);

// Returns the tokens that `flag` asks for, or else `usual` as far as the model's context goes.
// Throws InputError if it asks for more than that context.
int64_t within_context(const ModelSpec& spec, std::string_view flag, std::optional<int64_t> asked,
                       int64_t usual);

// One of several that share a base. The first has the AdapterId 1.
struct NamedAdapter {
  std::string name;
  std::string folder;
};

// Checked, but not yet loaded.
struct OpenedModel {
  std::string name;
  // Or a GGUF file, which stands for one.
  std::filesystem::path folder;
  ModelSpec spec;
  std::unique_ptr<ParameterSource> parameters;
  WeightFormat format = WeightFormat::f32;
  TextFiles text;
  bool has_random_weights = false;
  std::optional<EmbeddingRecipe> embedding;
  // By AdapterId, if ModelSettings::identifies_weights was set.
  std::vector<WeightOrigin> origins;
  // Without what only a rank knows.
  std::optional<WeightCache::Settings> weight_cache;
  // With lookup, and also with the spec's drafter or this model, if either is there.
  bool speculates = false;
  std::unique_ptr<OpenedModel> draft_model;
  WeightOrigin assistant_origin;
  // Why the checkpoint's prediction head could not be read, if it was wanted.
  std::string head_fault;

  // Tells of the checkpoint's parts that are no use to a text model, if it has any.
  void note_skipped_parts(const Console& console) const;
  StepLimits step_limits(bool on_host) const;
  DecoderSettings settings_for(const Rank& rank) const;
  // "2 ranks x 1 thread, avx2, bf16"
  std::string describe_job(const Rank& rank) const;

  // Collective.
  TpDecoder load(const Rank& rank, DecoderSettings settings) const;
  // Likewise with rank 0's `settings.kv`, for which the others wait with no deadline: it may follow
  // from input that has yet to arrive.
  TpDecoder load_when_ready(const Rank& rank, DecoderSettings settings) const;
};

struct ModelSettings {
  // A folder, a GGUF file or a hub id. Unset: the adapter's base, or else the default model.
  std::optional<std::string> name;
  std::optional<WeightFormat> weights;
  bool random_weights = false;
  std::optional<std::string> adapter;
  // In place of that.
  std::vector<NamedAdapter> named_adapters;
  std::optional<std::string> weight_cache;
  std::optional<KvType> kv;
  // "auto", "off", "lookup", or a draft model's folder or hub id.
  std::string draft = "off";
  // Quantized matrices of a GGUF file are not changed by `weights`.
  bool keeps_quantized_file = false;
  // The longest sequence that the user has asked for, which may choose the model's rope.
  std::optional<int64_t> context;
  // A model that was trained to embed is opened for that, and then gives no logits.
  bool may_embed = false;
  bool identifies_weights = false;

  ModelSettings with_context(std::optional<int64_t> tokens) const {
    ModelSettings changed = *this;
    changed.context = tokens;
    return changed;
  }

  // Downloads what is missing, and opens all but the parameters.
  OpenedModel find(const Console& console, bool on_host = true) const;
  // Likewise with them. Calling it before the ranks start downloads once, and reports a bad model
  // at once.
  OpenedModel open(const Console& console, bool on_host = true) const;
  // Collective. Each host finds or downloads the model for itself, and waits for the others.
  OpenedModel open(const Rank& rank) const;
};

}  // namespace shardlm
