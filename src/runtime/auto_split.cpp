#include "runtime/auto_split.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "comm/exchange.h"
#include "comm/memory_limits.h"
#include "infer/speed/device_speed.h"

namespace shardlm {
namespace {

// A rank with at least this much of another's speed is its like.
constexpr double like_speed = 0.85;
// Free memory changes between a look at it and the load.
constexpr double wanted_fullness = 0.97;
constexpr int most_moves = 300;
constexpr double fitted_steps = 1000;

// The largest becomes 1, and each a multiple of 1 / `steps` above 0.
std::vector<double> rounded_shares(std::vector<double> shares, double steps) {
  const double largest = std::ranges::max(shares);
  for (double& share : shares) {
    share = std::max(1.0, std::round(share / largest * steps)) / steps;
  }
  return shares;
}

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

std::vector<double> shares_by_speed(std::span<const double> speeds) {
  std::vector<size_t> order(speeds.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater(), [&](size_t rank) { return speeds[rank]; });

  std::vector<double> shares(speeds.size());
  for (auto first = order.begin(); first != order.end();) {
    const auto end = std::find_if(first, order.end(), [&](size_t rank) {
      return speeds[rank] < like_speed * speeds[*first];
    });
    const double median = speeds[first[(end - first) / 2]];
    for (; first != end; ++first) {
      shares[*first] = median;
    }
  }
  return rounded_shares(shares, 100);
}

FittedShares fit_shares(const std::vector<double>& shares, const Fullness& fullness) {
  std::vector<double> exact = shares;
  std::vector<double> tried = shares;
  std::vector<double> nearest = shares;
  double least_peak = std::numeric_limits<double>::infinity();
  for (int move = 0; move < most_moves; ++move) {
    const std::vector<double> full = fullness(tried);
    const auto [emptiest, fullest] = std::ranges::minmax(full);
    if (fullest < least_peak) {
      least_peak = fullest;
      nearest = tried;
    }
    const bool has_no_room = emptiest > 1 || (fullest <= 1 && emptiest > wanted_fullness);
    if (fullest <= wanted_fullness || has_no_room) break;
    // The fullest rank has no more work to give away.
    if (tried[std::ranges::max_element(full) - full.begin()] == 1 / fitted_steps) break;

    // Once all are nearly full, only an even fullness can help.
    const double goal = std::max(wanted_fullness, emptiest);
    for (size_t rank = 0; rank < exact.size(); ++rank) {
      if (full[rank] > goal) exact[rank] *= std::clamp(goal / full[rank], 0.75, 0.99);
    }
    tried = rounded_shares(exact, fitted_steps);
  }
  return {nearest, least_peak <= 1};
}

std::string split_flag(std::span<const double> shares) {
  return fmt::format("--split {}", fmt::join(shares, ","));
}

std::vector<double> time_for_shares(const Rank& rank) {
  if (rank.communicator.size() == 1) return {1.0};
  SpeedTrial trial(rank.communicator, rank.device, rank.placement.threads, timed_format);
  std::vector<double> shares =
      shares_by_speed(all_gather_values(rank.communicator, trial.products_per_s()));
  if (rank.is_first()) rank.console.note("by the ranks' speeds, {}", split_flag(shares));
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
  if (rank.is_first() && fitted.shares != rank.shares) {
    rank.console.note("{} the ranks' memory, {}", fitted.fits ? "to fit" : "nearest to fitting",
                      split_flag(fitted.shares));
  }
  return fitted.shares;
}

}  // namespace shardlm
