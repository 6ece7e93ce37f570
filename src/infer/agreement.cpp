#include "infer/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <string>

#include "comm/exchange.h"
#include "comm/memory_limits.h"
#include "model/parameters/checkpoint.h"
#include "model/parameters/fingerprint.h"

namespace shardlm {
namespace {

std::string describe_settings(const Device& device, const ModelSpec& spec,
                              const DecoderSettings& settings) {
  return fmt::format(
      "{} weights on {}, keys and values in {}, shares {}, {} stages, steps of {} tokens and {} "
      "sequences{}{}",
      name_of(settings.format), device.is_host() ? "CPUs" : "GPUs",
      name_of(spec.kv_dtype.value_or(activation_dtype(settings.format))),
      fmt::join(settings.shares, ","), settings.stages, settings.limits.tokens,
      settings.limits.sequences, settings.limits.spare_rows > 0 && !spec.embeds ? ", drafts" : "",
      spec.embeds ? ", for embeddings" : "");
}

ModelSpec without_own_formats(ModelSpec spec, WeightFormat format) {
  for (Parameter& parameter : spec.parameters) {
    parameter.format.reset();
  }
  if (is_quantized(format)) keep_mxfp4_experts(spec);
  return spec;
}

void check_all_have(Communicator& communicator, const std::string& own, std::string_view what,
                    std::string_view remedy) {
  const std::vector<std::string> all = all_gather_sequences(communicator, own);
  const auto other = std::ranges::find_if(all, [&](const auto& text) { return text != all[0]; });
  if (other == all.end()) return;
  throw AgreedInputError("ranks 0 and {} have different {}: ({}) and ({}). {}", other - all.begin(),
                         what, all[0], *other, remedy);
}

}  // namespace

void check_device_runs(const ModelSpec& spec, bool on_host) {
  const std::string lacking = spec.layers_without(&LayerTraits::runs_on_gpus);
  if (on_host || lacking.empty()) return;
  throw AgreedInputError("this {} model has {}, which only CPUs run; use --device cpu", spec.family,
                         lacking);
}

CacheSize agree_on_cache(const Device& device, Communicator& communicator, const ModelSpec& spec,
                         const DecoderSettings& settings) {
  const CacheRange range = settings.cache_range(spec);
  CacheSize size = range.most;
  const auto shrink_to = [&](const CacheSize& other) {
    size = {std::min(size.pages, other.pages), std::min(size.window_pages, other.window_pages),
            std::min(size.states, other.states)};
  };
  check_memory_limits(communicator, device, [&](std::span<const int> ranks, const auto& budget) {
    const auto needs_in = [&](WeightFormat format) {
      // Another format is for advice, and would replace a file's own.
      std::optional<ModelSpec> other;
      if (format != settings.format) other = without_own_formats(spec, format);
      std::vector<RankMemory> needs;
      for (const int rank : ranks) {
        const WeightLayout weights =
            lay_out_weights(other ? *other : spec, format, settings.partition(rank));
        needs.push_back(plan_rank_memory(spec, weights, settings.limits, device.is_host()));
        if (rank == 0) needs.back() += settings.reserved;
      }
      return needs;
    };
    shrink_to(fit_cache(needs_in, budget, settings.format, range));
  });
  std::ranges::for_each(all_gather_values(communicator, size), shrink_to);
  return size;
}

Partition agree_on_partition(const Device& device, Communicator& communicator,
                             const ModelSpec& spec, const ParameterSource& parameters,
                             const DecoderSettings& settings) {
  if (communicator.size() > 1) {
    std::string model;
    agree(communicator, [&] { model = describe_copy(spec, parameters); });
    check_all_have(communicator, model, "models",
                   "Give every host the same files, or the same revision from the hub");
    check_all_have(communicator, describe_settings(device, spec, settings), "settings",
                   "Give every rank the same");
  }
  check_device_runs(spec, device.is_host());
  invariant(std::ssize(settings.shares) == communicator.size(), "every rank has a share");
  return settings.partition(communicator.rank());
}

}  // namespace shardlm
