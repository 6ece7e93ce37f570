#include "train/trainable.h"

#include "base/error.h"
#include "infer/agreement.h"
#include "model/adapters/adapter.h"
#include "model/families/family.h"
#include "model/gguf/gguf_parameters.h"
#include "model/parameters/checkpoint.h"
#include "model/parameters/initial_parameters.h"
#include "model/parameters/ngram_tables.h"

namespace shardlm {
namespace {

bool keeps_file_formats(const TrainSettings& settings) {
  return settings.base_format && is_coded(*settings.base_format);
}

ModelSpec read_base_spec(const std::filesystem::path& folder, const TrainSettings& settings) {
  ModelSpec spec = read_model_spec(folder);
  spec.stretch_context(settings.rows.max_length);
  const bool has_mxfp4 = settings.base_format && keep_mxfp4_experts(spec);
  if (!keeps_file_formats(settings)) return spec;
  if (has_mxfp4) {
    for (Parameter& parameter : spec.parameters) {
      parameter.format = parameter.format.value_or(settings.precision);
    }
  } else {
    keep_gguf_formats(folder, spec);
  }
  return spec;
}

}  // namespace

std::unique_ptr<ParameterSource> open_starting_values(const std::filesystem::path& folder,
                                                      const TrainSettings& settings,
                                                      ModelSpec& spec) {
  if (settings.from_scratch) {
    generate_ngram_tables(initial_parameters(folder, spec, settings.batches.seed), spec);
    return initial_parameters(folder, spec, settings.batches.seed);
  }
  open_ngram_tables(folder, spec);
  return open_checkpoint(folder, spec);
}

BaseModel open_base_model(const std::filesystem::path& folder, const TrainSettings& settings) {
  BaseModel base{.spec = read_base_spec(folder, settings)};
  base.parameters = open_starting_values(folder, settings, base.spec);
  if (settings.lora) {
    base.parameters = base_for_adapter(std::move(base.parameters), base.spec, *settings.lora);
  }
  return base;
}

ModelSpec read_training_spec(const std::filesystem::path& folder, const TrainSettings& settings) {
  ModelSpec spec = read_base_spec(folder, settings);
  if (settings.lora) fit_to_adapter(spec, *settings.lora);
  return spec;
}

TrainSettings settle_for_device(TrainSettings settings, const ModelSpec& spec, bool on_host) {
  check_device_runs(spec, on_host);
  std::optional<bool>& same_bits = settings.execution.same_bits;
  // An adapter's gradients are a small part of the work, and a whole model's are not.
  same_bits = same_bits.value_or(on_host && settings.lora);
  if (on_host) return settings;
  if (*same_bits) throw InputError("--same-bits on is for CPUs; use --device cpu");
  if (keeps_file_formats(settings)) settings.base_format.reset();
  if (settings.base_format) {
    throw InputError("only CPUs train on a base in {}; use --device cpu, or leave out --weights",
                     name_of(*settings.base_format));
  }
  return settings;
}

}  // namespace shardlm
