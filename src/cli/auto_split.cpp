#include "cli/auto_split.h"

#include <algorithm>

#include "comm/exchange.h"
#include "comm/memory_limits.h"
#include "infer/speed/device_speed.h"
#include "launch/output.h"

namespace shardlm {
namespace {

// A host that the weights filled would leave the whole job with a very short context.
constexpr int64_t useful_tokens = 4096;

struct Limit {
  std::vector<int> ranks;
  int64_t available_bytes = 0;
};

std::vector<Limit> own_limits(const Rank& rank) {
  std::vector<Limit> limits;
  check_memory_limits(rank.communicator, rank.device,
                      [&](std::span<const int> ranks, const MemoryBudget& budget) {
                        limits.push_back({{ranks.begin(), ranks.end()}, budget.available_bytes});
                      });
  // Ranks that share a memory look at it at different moments, but must come to one figure.
  const auto seen = all_gather_values(rank.communicator, limits.front().available_bytes);
  for (const int other : limits.front().ranks) {
    limits.front().available_bytes = std::min(limits.front().available_bytes, seen[other]);
  }
  return limits;
}

double fullness_of(const std::vector<Limit>& limits, const std::vector<int64_t>& needs) {
  double fullness = 0;
  for (const Limit& limit : limits) {
    double bytes = 0;
    for (const int rank : limit.ranks) {
      bytes += static_cast<double>(needs[rank]);
    }
    fullness =
        std::max(fullness, bytes / std::max(1.0, static_cast<double>(limit.available_bytes)));
  }
  return fullness;
}

}  // namespace

std::vector<double> time_for_shares(Communicator& communicator, Device& device, int threads) {
  if (communicator.size() == 1) return {1.0};
  const double speed = SpeedTrial(communicator, device, threads, timed_format).products_per_s();
  std::vector<double> shares = shares_by_speed(all_gather_values(communicator, speed));
  if (communicator.rank() == 0) {
    print_log(fmt::format("note: by the ranks' speeds, {}\n", split_flag(shares)));
  }
  return shares;
}

std::vector<double> shares_within_memory(const Rank& rank, const std::vector<BytesFor>& needs) {
  Communicator& communicator = rank.communicator;
  const std::vector<Limit> limits = own_limits(rank);
  FittedShares fitted{rank.shares};
  for (const BytesFor& bytes_for : needs) {
    fitted = fit_shares(rank.shares, [&](const std::vector<double>& shares) {
      const std::vector<int64_t> bytes = all_gather_values(communicator, bytes_for(shares));
      return all_gather_values(communicator, fullness_of(limits, bytes));
    });
    if (fitted.fits) break;
  }
  if (communicator.rank() == 0 && fitted.shares != rank.shares) {
    print_log(fmt::format("note: {} the ranks' memory, {}\n",
                          fitted.fits ? "to fit" : "nearest to fitting",
                          split_flag(fitted.shares)));
  }
  return fitted.shares;
}

std::vector<double> shares_within_memory(const Rank& rank, const ModelSpec& spec,
                                         const DecoderSettings& settings) {
  const CacheRange range = settings.cache_range(spec);
  const auto with_pages = [&](int64_t pages) -> BytesFor {
    return [&, pages](const std::vector<double>& shares) {
      const WeightLayout weights = lay_out_weights(
          spec, settings.format, partition_of(rank.communicator.rank(), shares, settings.stages));
      return plan_rank_memory(spec, weights, settings.limits, rank.device.is_host())
          .total_bytes(range.with_pages(pages));
    };
  };
  const int64_t least = range.least.pages;
  const int64_t useful = std::min(range.most.pages, useful_tokens / page_tokens);
  return shares_within_memory(rank, {with_pages(std::max(least, useful)), with_pages(least)});
}

}  // namespace shardlm
