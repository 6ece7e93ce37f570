#include "infer/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <string>

#include "comm/exchange.h"
#include "comm/memory_limits.h"
#include "model/fingerprint.h"

namespace shardlm {
namespace {

std::string describe_settings(const Device& device, const DecoderSettings& settings) {
  return fmt::format("{} weights on {}, shares {}, {} stages, steps of {} tokens and {} sequences",
                     name_of(settings.format), device.is_host() ? "CPUs" : "GPUs",
                     fmt::join(settings.shares, ","), settings.stages, settings.limits.tokens,
                     settings.limits.sequences);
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

int64_t agree_on_kv_pages(const Device& device, Communicator& communicator, const ModelSpec& spec,
                          const DecoderSettings& settings) {
  KvDemand demand = settings.kv;
  demand.most_pages = std::min(demand.most_pages, max_kv_pages);
  int64_t pages = max_kv_pages;
  check_memory_limits(communicator, device, [&](std::span<const int> ranks, const auto& budget) {
    const auto needs_in = [&](WeightFormat format) {
      std::vector<RankMemory> needs;
      for (const int rank : ranks) {
        const WeightLayout weights = lay_out_weights(spec, format, settings.partition(rank));
        needs.push_back(plan_rank_memory(spec, weights, settings.limits, device.is_host()));
      }
      return needs;
    };
    pages = std::min(pages, fit_kv_pages(needs_in, budget, settings.format, demand));
  });
  return std::ranges::min(all_gather_values(communicator, pages));
}

Partition agree_on_partition(const Device& device, Communicator& communicator,
                             const ModelSpec& spec, const ParameterSource& parameters,
                             const DecoderSettings& settings) {
  if (communicator.size() > 1) {
    std::string model;
    agree(communicator, [&] { model = describe_copy(spec, parameters); });
    check_all_have(communicator, model, "models",
                   "Give every host the same files, or the same revision from the hub");
    check_all_have(communicator, describe_settings(device, settings), "settings",
                   "Give every rank the same");
  }
  invariant(std::ssize(settings.shares) == communicator.size(), "every rank has a share");
  return settings.partition(communicator.rank());
}

}  // namespace shardlm
