#include "cli/model_flags.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <system_error>
#include <utility>

#include "cli/auto_split.h"
#include "cli/model_folder.h"
#include "comm/exchange.h"
#include "formats/weights/weight_files.h"
#include "launch/output.h"
#include "model/adapters/adapter.h"
#include "model/export/stochastic_rounding.h"
#include "model/families/family.h"
#include "model/parameters/deferred_parameters.h"

namespace shardlm {
namespace {

std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string base_of(const std::string& adapter) {
  if (const auto base = find_base_model(adapter)) return *base;
  throw InputError(
      "{}: {} has no base_model_name_or_path. Give the model that the adapter was trained on as "
      "--model",
      adapter, adapter_config_name);
}

void check_cache_folder(const std::filesystem::path& folder) {
  if (folder.empty()) throw InputError("--weight-cache needs the name of a folder");
  std::error_code ignored;
  if (exists(folder, ignored) && !is_directory(folder, ignored)) {
    throw InputError("--weight-cache: {} is not a folder", folder.string());
  }
}

// "name" of a hub's owner/name, or of a folder.
std::string last_part(const std::string& model) {
  const std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

std::shared_ptr<const WeightCache> cache_for(const Rank& rank, WeightCache::Settings settings) {
  settings.device = rank.device.description();
  settings.cpu = {rank.placement.threads, rank.placement.cores, rank.placement.wait_style};
  settings.on_notice = [](std::string_view text) { print_log(fmt::format("{}\n", text)); };
  return std::make_shared<WeightCache>(std::move(settings));
}

}  // namespace

void OpenedModel::note_skipped_parts() const {
  if (has_random_weights) return;
  if (const auto parts = list_skipped_parts(folder); !parts.empty()) {
    print_log(fmt::format("note: using only the text model, and skipping its checkpoint's {}\n",
                          fmt::join(parts, ", ")));
  }
}

DecoderSettings OpenedModel::settings_for(const Rank& rank) const {
  return {.format = format,
          .shares = rank.shares,
          .limits = default_step_limits(rank.device.is_host()),
          .stages = rank.stages};
}

TpDecoder OpenedModel::load(const Rank& rank, const DecoderSettings& settings) const {
  DecoderSettings fitted = settings;
  if (rank.may_move_work) fitted.shares = shares_within_memory(rank, spec, settings);
  if (weight_cache) fitted.weight_cache = cache_for(rank, *weight_cache);
  if (rank.communicator.rank() == 0) {
    if (weight_cache && rank.may_move_work && rank.communicator.size() > 1) {
      print_log(
          "note: --split auto times the ranks at each start, and new shares are packed again; to "
          "reuse --weight-cache, give the last --split above instead\n");
    }
    note_skipped_parts();
  }
  return {rank.device, rank.communicator, spec, *parameters, fitted};
}

void ModelFlags::add_to(Flags& flags) {
  model = default_model;
  flags.add({"--model", "M", fmt::format("{} (default: {})", model_help, model)},
            [this](const std::string& text) {
              model = text;
              is_model_given = true;
            });
  add_weights_flag(flags, weights);
}

void ModelFlags::add_adapter_to(Flags& flags) {
  flags.add_text({"--adapter", "DIR", "A LoRA adapter; without --model, on its own base"}, adapter);
}

void ModelFlags::add_weight_cache_to(Flags& flags) {
  flags.add_text({"--weight-cache", "DIR", "Keep each rank's packed weights here, to start faster"},
                 weight_cache);
}

WeightFormat ModelFlags::format_for(const ModelSpec& spec) const {
  return weights.value_or(spec.stored_dtype == DType::bf16 ? WeightFormat::bf16
                                                           : WeightFormat::f32);
}

OpenedModel ModelFlags::find() const {
  if (weight_cache) check_cache_folder(*weight_cache);
  const bool is_adapters_base = adapter && !is_model_given;
  OpenedModel opened{.name = is_adapters_base ? base_of(*adapter) : model,
                     .has_random_weights = random_weights};
  try {
    opened.folder =
        model_folder(opened.name, random_weights ? ModelFiles::config : ModelFiles::all);
  } catch (const InputError& error) {
    if (!is_adapters_base) throw;
    throw InputError(
        "the base that the adapter {} names: {}. If it is elsewhere, give it as --model", *adapter,
        error.what());
  }
  if (weight_cache) {
    opened.weight_cache = {.folder = *weight_cache,
                           .label = last_part(opened.name),
                           .origin = identify_weights(opened.folder, random_weights, adapter)};
  }
  opened.spec = read_model_spec(opened.folder);
  if (random_weights && opened.spec.has_experts()) {
    // Random attention averages its inputs, so after a few layers all tokens would be alike and
    // choose the same experts. A large embedding keeps them apart.
    opened.spec.embedding_scale *= 256;
  }
  opened.format = format_for(opened.spec);
  opened.text = find_text_files(opened.folder, adapter);
  return opened;
}

OpenedModel ModelFlags::open() const {
  OpenedModel opened = find();
  if (random_weights) {
    opened.parameters = random_parameters(activation_dtype(opened.format));
  } else if (weight_cache) {
    // The headers of a large checkpoint take a good part of the time that its cached weights do.
    opened.parameters = open_on_first_use(
        [folder = opened.folder, spec = opened.spec] { return open_checkpoint(folder, spec); });
  } else {
    opened.parameters = open_checkpoint(opened.folder, opened.spec);
  }
  if (opened.format == WeightFormat::bf16 && needs_stochastic_rounding(opened.folder)) {
    opened.parameters = rounded_stochastically(std::move(opened.parameters));
  }
  if (adapter) {
    opened.parameters = attach_adapter(std::move(opened.parameters), opened.spec, *adapter);
  }
  return opened;
}

OpenedModel ModelFlags::open(const Rank& rank) const {
  if (weight_cache && !rank.device.is_host()) {
    throw InputError("--weight-cache is for CPUs, and does not work with --device cuda");
  }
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
