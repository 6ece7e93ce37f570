// --model, --weights, --adapter and --weight-cache, and the model as each rank opens it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "cli/command.h"
#include "infer/tp_decoder.h"
#include "model/weights/weight_cache.h"
#include "text/text_files.h"

namespace shardlm {

// Checked, but not yet loaded.
struct OpenedModel {
  // --model, or the adapter's base.
  std::string name;
  std::filesystem::path folder;
  ModelSpec spec;
  std::unique_ptr<ParameterSource> parameters;
  WeightFormat format = WeightFormat::f32;
  TextFiles text;
  bool has_random_weights = false;
  // Without what only a rank knows.
  std::optional<WeightCache::Settings> weight_cache;

  // Tells of the checkpoint's parts that are no use to a text model, if it has any.
  void note_skipped_parts() const;
  DecoderSettings settings_for(const Rank& rank) const;
  TpDecoder load(const Rank& rank, const DecoderSettings& settings) const;
};

struct ModelFlags {
  std::string model;
  // If not, `model` is the default, which gives way to an adapter's base.
  bool is_model_given = false;
  std::optional<WeightFormat> weights;
  // Only bench has a flag for it.
  bool random_weights = false;
  std::optional<std::string> adapter;
  std::optional<std::string> weight_cache;

  void add_to(Flags& flags);
  void add_adapter_to(Flags& flags);
  void add_weight_cache_to(Flags& flags);

  // --weights, or else bf16 for a bf16 checkpoint and f32 for any other.
  WeightFormat format_for(const ModelSpec& spec) const;

  // Downloads what is missing, and opens all but the parameters.
  OpenedModel find() const;
  // Likewise with them. Calling it before the ranks start downloads once, and reports a bad model
  // at once.
  OpenedModel open() const;
  // Collective. Each host finds or downloads the model for itself, and waits for the others.
  OpenedModel open(const Rank& rank) const;
};

// "2 ranks x 1 thread, avx2, bf16"
std::string describe_job(const Rank& rank, WeightFormat format);

}  // namespace shardlm
