#include "cli/auto_shares.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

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

}  // namespace shardlm
