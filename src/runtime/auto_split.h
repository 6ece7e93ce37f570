// --split auto: shares from the ranks' speeds, and then from their memory. Shares have few digits,
// so that what is printed can be passed back and gives the same cut.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "device/storage.h"
#include "runtime/rank.h"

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

// What the ranks are timed in. They run one instruction set, so the format matters little.
constexpr WeightFormat timed_format = WeightFormat::bf16;

// These two are collective, and rank 0 notes what was chosen.
std::vector<double> time_for_shares(const Rank& rank);

// The memory that this rank would need if the job had these shares.
using BytesFor = std::function<int64_t(const std::vector<double>& shares)>;

// The rank's shares, changed to make room for the first of `needs` that there can be room for. If
// there is none, it is for the caller's own check of the memory to refuse.
std::vector<double> shares_within_memory(const Rank& rank, const std::vector<BytesFor>& needs);

}  // namespace shardlm
