// The arithmetic of --split auto: shares from the ranks' speeds, and then from their memory.
// Shares have few digits, so that what is printed can be passed back and gives the same cut.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shardlm {

// In proportion, and 1 for the fastest. Speeds that may differ by noise alone get the same share.
std::vector<double> shares_by_speed(std::span<const double> speeds);

// For each rank, what would be needed of its tightest limit on memory: 1 is all of it.
using Fullness = std::function<std::vector<double>(const std::vector<double>& shares)>;

struct FittedShares {
  std::vector<double> shares;
  bool fits = false;
};

// Moves work from the ranks that are too full to the others, and little more than it must. If no
// split fits, it gives the nearest that it found.
FittedShares fit_shares(const std::vector<double>& shares, const Fullness& fullness);

// "--split 1,0.52"
std::string split_flag(std::span<const double> shares);

}  // namespace shardlm
