#include "runtime/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

#include "comm/exchange.h"
#include "formats/gguf/model_file.h"
#include "formats/weights/tensor_names.h"
#include "formats/weights/weight_files.h"
#include "model/adapters/adapter.h"
#include "model/export/stochastic_rounding.h"
#include "model/gguf/gguf_parameters.h"
#include "model/parameters/checkpoint.h"
#include "model/parameters/deferred_parameters.h"
#include "model/parameters/ngram_tables.h"
#include "runtime/auto_split.h"
#include "runtime/drafting.h"

namespace shardlm {
namespace {

// A host that the weights filled would leave the whole job with a very short context.
constexpr int64_t useful_tokens = 4096;

std::string base_of(const std::string& adapter) {
  if (const auto base = find_base_model(adapter)) return *base;
  throw InputError(
      "{}: {} has no base_model_name_or_path. Give the model that the adapter was trained on as "
      "--model",
      adapter, adapter_config_name);
}

// Without --model, they must agree on their base.
std::optional<std::string> adapter_for_base(const ModelSettings& settings) {
  if (settings.named_adapters.empty() || settings.name) return settings.adapter;
  const NamedAdapter& first = settings.named_adapters.front();
  for (const NamedAdapter& other : settings.named_adapters) {
    if (base_of(other.folder) == base_of(first.folder)) continue;
    throw InputError(
        "the adapters {} and {} name different bases, {} and {}. If those are one model, give it "
        "as --model",
        first.name, other.name, base_of(first.folder), base_of(other.folder));
  }
  return first.folder;
}

std::vector<std::filesystem::path> adapter_folders(const ModelSettings& settings) {
  if (settings.adapter) return {*settings.adapter};
  std::vector<std::filesystem::path> folders;
  folders.reserve(settings.named_adapters.size());
  for (const NamedAdapter& adapter : settings.named_adapters) {
    folders.emplace_back(adapter.folder);
  }
  return folders;
}

std::vector<WeightOrigin> identify_each(const ModelSettings& settings,
                                        const std::filesystem::path& base) {
  std::vector<WeightOrigin> origins;
  if (!settings.adapter) origins.push_back(identify_weights(base, settings.random_weights));
  for (const std::filesystem::path& folder : adapter_folders(settings)) {
    origins.push_back(identify_weights(base, settings.random_weights, {&folder, 1}));
    // Alone, an adapter may replace tables that it only shares with others.
    if (!settings.adapter) ++origins.back().place;
  }
  return origins;
}

// "name" of a hub's owner/name, or of a folder.
std::string last_part(const std::string& model) {
  const std::filesystem::path path = std::filesystem::absolute(model).lexically_normal();
  return (path.has_filename() ? path : path.parent_path()).filename();
}

std::shared_ptr<const WeightCache> cache_for(const Rank& rank, WeightCache::Settings settings) {
  settings.is_read_only = rank.is_stopgap;
  settings.device = rank.device.description();
  settings.cpu = {rank.placement.threads, rank.placement.cores, rank.placement.wait_style};
  settings.on_notice = [log = rank.console.log](std::string_view text) {
    log(fmt::format("{}\n", text));
  };
  return std::make_shared<WeightCache>(std::move(settings));
}

// Makes room for the weights, and a KV cache of a useful size.
std::vector<double> decoder_shares(const Rank& rank, const ModelSpec& spec,
                                   const DecoderSettings& settings) {
  const CacheRange range = settings.cache_range(spec);
  const auto with_pages = [&](int64_t pages) -> BytesFor {
    return [&, pages](const std::vector<double>& shares) {
      const WeightLayout weights = lay_out_weights(
          spec, settings.format, partition_of(rank.communicator.rank(), shares, settings.stages));
      RankMemory memory = plan_rank_memory(spec, weights, settings.limits, rank.device.is_host());
      if (rank.is_first()) memory += settings.reserved;
      return memory.total_bytes(range.with_pages(pages));
    };
  };
  const int64_t least = range.least.pages;
  const int64_t useful = std::min(range.most.pages, useful_tokens / page_tokens);
  return shares_within_memory(rank, {with_pages(std::max(least, useful)), with_pages(least)});
}

}  // namespace

void check_cache_folder(std::string_view flag, const std::filesystem::path& folder) {
  if (folder.empty()) throw InputError("{} needs the name of a folder", flag);
  std::error_code ignored;
  if (exists(folder, ignored) && !is_directory(folder, ignored)) {
    throw InputError("{}: {} is not a folder", flag, folder.string());
  }
}

std::filesystem::path model_folder(const std::string& model, const Console& console,
                                   ModelFiles files,
                                   ModelSpec (*vet)(const std::filesystem::path&)) {
  const ModelRequest request{
      .model = model, .files = files, .vet_config = vet, .on_notice = console.on_notice()};
  std::filesystem::path folder = console.download
                                     ? console.download(request)
                                     : find_model(request, HubSettings::from_environment());
  refuse_adapter_as_model(folder);
  return folder;
}

NamedFolder find_base_folder(const std::optional<std::string>& name,
                             const std::optional<std::string>& adapter, const Console& console,
                             ModelFiles files) {
  const bool is_adapters_base = adapter && !name;
  const std::string model =
      is_adapters_base ? base_of(*adapter) : name.value_or(std::string(default_model));
  try {
    return {model, model_folder(model, console, files)};
  } catch (const InputError& error) {
    if (!is_adapters_base) throw;
    throw InputError(
        "the base that the adapter {} names: {}. If it is elsewhere, give it as --model", *adapter,
        error.what());
  }
}

WeightFormat default_format(const ModelSpec& spec) {
  return spec.stored_dtype == DType::bf16 ? WeightFormat::bf16 : WeightFormat::f32;
}

WeightFormat choose_format(std::optional<WeightFormat> asked, const std::filesystem::path& folder,
                           ModelSpec& spec) {
  // To round them again would lose more, and save next to nothing.
  if (!asked || is_quantized(*asked)) keep_mxfp4_experts(spec);
  if (asked || !gguf::is_model_file(folder)) return asked.value_or(default_format(spec));
  return keep_gguf_formats(folder, spec);
}

std::string_view name_of(KvType type) {
  return std::array{"f32", "bf16", "q8"}.at(static_cast<size_t>(type));
}

DType choose_kv_dtype(std::optional<KvType> asked, const ModelSpec& spec, WeightFormat format,
                      bool on_host) {
  const DType usual = activation_dtype(format);
  // It adds about a hundredth to what q4 loses, but up to a tenth to what q8 does. That is not
  // known of Gemma 4, whose scores are far sharper, and whose heads have 512 elements to a scale.
  const bool takes_bytes =
      on_host && format == WeightFormat::q4 && !spec.family.starts_with("gemma4");
  if (!asked) return takes_bytes ? DType::i8 : usual;
  const DType dtype =
      std::array{DType::f32, DType::bf16, DType::i8}.at(static_cast<size_t>(*asked));
  if (!on_host && dtype != usual) {
    throw InputError("a GPU keeps the KV cache of {} weights in {}, not in {}", name_of(format),
                     name_of(usual), name_of(*asked));
  }
  return dtype;
}

int64_t count_parameters(const ModelSpec& spec) {
  int64_t count = 0;
  for (const Parameter& parameter : spec.parameters) {
    count += parameter.rows * parameter.columns;
  }
  return count;
}

int64_t within_context(const ModelSpec& spec, std::string_view flag, std::optional<int64_t> asked,
                       int64_t usual) {
  if (asked > spec.context) {
    throw InputError("{} {} is past the model's context of {}", flag, *asked, spec.context);
  }
  return asked.value_or(std::min(usual, spec.context));
}

void OpenedModel::note_skipped_parts(const Console& console) const {
  if (has_random_weights) return;
  std::set<std::string_view> parts = list_skipped_parts(folder);
  if (spec.prediction_head) parts.erase(prediction_head_part);
  if (!parts.empty()) {
    console.note("using only the text model, and skipping its checkpoint's {}{}",
                 fmt::join(parts, ", "),
                 head_fault.empty() ? "" : ". The head cannot draft: " + head_fault);
  }
}

StepLimits OpenedModel::step_limits(bool on_host) const {
  StepLimits limits = default_step_limits(on_host);
  if (speculates) limits.spare_rows = max_draft_tokens;
  if (embedding) limits.spare_rows = limits.tokens - limits.sequences;
  return limits;
}

DecoderSettings OpenedModel::settings_for(const Rank& rank) const {
  return {.format = format,
          .shares = rank.shares,
          .limits = step_limits(rank.device.is_host()),
          .stages = rank.stages};
}

std::string OpenedModel::describe_job(const Rank& rank) const {
  const std::string threads =
      rank.device.is_host() ? " x " + counted(rank.placement.threads, "thread") : "";
  return fmt::format("{}{}, {}, {}", counted(rank.communicator.size(), "rank"), threads,
                     rank.device.description(), name_of(format));
}

TpDecoder OpenedModel::load(const Rank& rank, DecoderSettings settings) const {
  if (draft_model) {
    settings.reserved = draft_model_memory(*draft_model, settings, rank.device.is_host());
  }
  if (rank.may_move_work) {
    ModelSpec planned = spec;
    if (spec.assistant && settings.stages > 1) planned.drop_drafter();
    settings.shares = decoder_shares(rank, planned, settings);
  }
  ModelSpec loaded = keep_head_if_it_fits(rank, spec, settings);
  if (weight_cache) {
    WeightCache::Settings cache = *weight_cache;
    // So that runs with and without the head do not replace each other's file.
    if (loaded.prediction_head) ++cache.origin.place;
    if (loaded.assistant) {
      cache.origin.place ^= assistant_origin.place;
      cache.origin.contents ^= assistant_origin.contents;
    }
    settings.weight_cache = cache_for(rank, std::move(cache));
  }
  // With a weight cache, this is the first look at the checkpoint.
  agree(rank.communicator, [&] {
    if (!rank.is_first()) return;
    if (weight_cache && rank.may_move_work && rank.communicator.size() > 1) {
      rank.console.note(
          "--split auto times the ranks at each start, and new shares are packed again; to reuse "
          "--weight-cache, give the last --split above instead");
    }
    note_skipped_parts(rank.console);
  });
  return {rank.device, rank.communicator, std::move(loaded),
          *parameters, settings,          rank.show_progress()};
}

TpDecoder OpenedModel::load_when_ready(const Rank& rank, DecoderSettings settings) const {
  rank.communicator.broadcast_when_ready(std::as_writable_bytes(std::span(&settings.kv, 1)), 0);
  return load(rank, std::move(settings));
}

OpenedModel ModelSettings::find(const Console& console, bool on_host) const {
  if (weight_cache) check_cache_folder("--weight-cache", *weight_cache);
  const ModelFiles files = may_embed ? ModelFiles::all_and_pooling : ModelFiles::all;
  const NamedFolder base = find_base_folder(name, adapter_for_base(*this), console,
                                            random_weights ? ModelFiles::config : files);
  OpenedModel opened{
      .name = base.name, .folder = base.folder, .has_random_weights = random_weights};
  if (weight_cache) {
    opened.weight_cache = {
        .folder = *weight_cache,
        .label = last_part(opened.name),
        .origin = identify_weights(opened.folder, random_weights, adapter_folders(*this))};
    if (!named_adapters.empty()) opened.weight_cache->origin.place += 4;
  }
  if (identifies_weights) opened.origins = identify_each(*this, opened.folder);
  opened.spec = read_model_spec(opened.folder);
  if (may_embed) opened.embedding = read_embedding_recipe(opened.folder);
  const int64_t usual_context = opened.spec.context;
  opened.spec.stretch_context(context);
  // Calibration runs the model, so each rope has weights of its own. A prediction head adds 1.
  if (weight_cache && opened.spec.context != usual_context) opened.weight_cache->origin.place += 2;
  if (random_weights && opened.spec.has_experts()) {
    // Random attention averages its inputs, so after a few layers all tokens would be alike and
    // choose the same experts. A large embedding keeps them apart.
    opened.spec.embedding_scale *= 256;
  }
  std::optional<WeightFormat> asked = weights;
  if (random_weights && gguf::is_model_file(opened.folder)) {
    asked = weights.value_or(default_format(opened.spec));
  }
  if (keeps_quantized_file) {
    ModelSpec own = opened.spec;
    if (is_coded(choose_format({}, opened.folder, own))) asked.reset();
  }
  opened.format = choose_format(asked, opened.folder, opened.spec);
  if (opened.embedding) opened.spec.drop_head();
  opened.spec.kv_dtype = choose_kv_dtype(kv, opened.spec, opened.format, on_host);
  opened.text = find_text_files(opened.folder, adapter);
  return opened;
}

OpenedModel ModelSettings::open(const Console& console, bool on_host) const {
  if (weight_cache && !on_host) {
    throw InputError("--weight-cache is for CPUs, and does not work with --device cuda");
  }
  OpenedModel opened = find(console, on_host);
  if (random_weights) {
    opened.parameters = random_parameters(activation_dtype(opened.format));
  } else if (weight_cache) {
    // The headers of a large checkpoint take a good part of the time that its cached weights do.
    opened.parameters = open_on_first_use(
        [folder = opened.folder, spec = opened.spec] { return open_checkpoint(folder, spec); });
  } else {
    opened.parameters = open_checkpoint(opened.folder, opened.spec);
  }
  if (random_weights) {
    generate_ngram_tables(random_parameters(activation_dtype(opened.format)), opened.spec);
  } else {
    open_ngram_tables(opened.folder, opened.spec);
  }
  if (opened.format == WeightFormat::bf16 && needs_stochastic_rounding(opened.folder)) {
    opened.parameters = rounded_stochastically(std::move(opened.parameters));
  }
  if (adapter) {
    opened.parameters =
        attach_adapter(std::move(opened.parameters), opened.spec, opened.format, *adapter);
  }
  for (const NamedAdapter& named : named_adapters) {
    opened.parameters =
        attach_shared_adapter(std::move(opened.parameters), opened.spec, named.folder);
  }
  if (!opened.embedding) open_drafters(*this, console, on_host, opened);
  return opened;
}

OpenedModel ModelSettings::open(const Rank& rank) const {
  OpenedModel opened = open(rank.console, rank.device.is_host());
  wait_for_hosts(rank.communicator);
  return opened;
}

}  // namespace shardlm
