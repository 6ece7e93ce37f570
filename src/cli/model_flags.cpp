#include "cli/model_flags.h"

#include <fmt/format.h>
#include <utility>

#include "cli/auto_split.h"
#include "cli/model_folder.h"
#include "comm/exchange.h"
#include "formats/chat_template_file.h"
#include "model/adapter.h"
#include "model/family.h"

namespace shardlm {
namespace {

std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace

DecoderSettings OpenedModel::settings_for(const Rank& rank) const {
  return {.format = format,
          .shares = rank.shares,
          .limits = default_step_limits(rank.device.is_host()),
          .stages = rank.stages};
}

TpDecoder OpenedModel::load(const Rank& rank, const DecoderSettings& settings) const {
  DecoderSettings fitted = settings;
  if (rank.may_move_work) fitted.shares = shares_within_memory(rank, spec, settings);
  return {rank.device, rank.communicator, spec, *parameters, fitted};
}

void ModelFlags::add_to(Flags& flags) {
  add_model_flag(flags, model);
  add_weights_flag(flags, weights);
}

void ModelFlags::add_adapter_to(Flags& flags) {
  flags.add_text({"--adapter", "DIR", "A LoRA adapter to add to the model's weights"}, adapter);
}

WeightFormat ModelFlags::format_for(const ModelSpec& spec) const {
  return weights.value_or(spec.stored_dtype == DType::bf16 ? WeightFormat::bf16
                                                           : WeightFormat::f32);
}

OpenedModel ModelFlags::open() const {
  OpenedModel opened;
  opened.folder = model_folder(model, random_weights ? ModelFiles::config : ModelFiles::all);
  opened.spec = read_model_spec(opened.folder);
  opened.format = format_for(opened.spec);
  opened.parameters = random_weights ? random_parameters(activation_dtype(opened.format))
                                     : open_checkpoint(opened.folder, opened.spec);
  if (adapter) {
    opened.parameters = with_adapter(std::move(opened.parameters), opened.spec, *adapter);
    opened.chat_template = find_chat_template(*adapter);
  }
  return opened;
}

OpenedModel ModelFlags::open(const Rank& rank) const {
  OpenedModel opened = open();
  wait_for_hosts(rank.communicator);
  return opened;
}

std::string describe_job(const Rank& rank, WeightFormat format) {
  const std::string threads =
      rank.device.is_host() ? " x " + counted(rank.placement.threads, "thread") : "";
  return fmt::format("{}{}, {}, {}", counted(rank.communicator.size(), "rank"), threads,
                     rank.device.description(), name_of(format));
}

}  // namespace shardlm
