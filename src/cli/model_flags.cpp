#include "cli/model_flags.h"

#include "cli/model_folder.h"
#include "model/family.h"

namespace shardlm {

DecoderSettings OpenedModel::settings_for(const Rank& rank) const {
  return {.format = format,
          .shares = rank.shares,
          .limits = default_step_limits(rank.device.is_host())};
}

TpDecoder OpenedModel::load(const Rank& rank, const DecoderSettings& settings) const {
  return {rank.device, rank.communicator, spec, *parameters, settings};
}

void ModelFlags::add_to(Flags& flags) {
  add_model_flag(flags, model);
  add_weights_flag(flags, weights);
}

WeightFormat ModelFlags::format_for(std::optional<DType> stored) const {
  return weights.value_or(stored == DType::bf16 ? WeightFormat::bf16 : WeightFormat::f32);
}

OpenedModel ModelFlags::open() const {
  OpenedModel opened;
  opened.folder = model_folder(model, random_weights ? ModelFiles::config : ModelFiles::all);
  opened.spec = read_model_spec(opened.folder);
  const ModelSpec& spec = opened.spec;
  if (random_weights) {
    opened.format = format_for(spec.stored_dtype);
    opened.parameters = random_parameters(activation_dtype(opened.format));
  } else {
    opened.parameters = open_checkpoint(opened.folder, spec);
    opened.format = format_for(opened.parameters->dtype(spec.parameters.at(spec.embedding)));
  }
  return opened;
}

}  // namespace shardlm
