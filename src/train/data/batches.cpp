#include "train/data/batches.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <optional>
#include <queue>
#include <random>
#include <utility>

#include "base/error.h"

namespace shardlm {
namespace {

// The longest first, each to the rank that would then finish soonest.
std::vector<MicroBatch> deal_to_ranks(std::span<const Example> batch,
                                      std::span<const double> shares) {
  MicroBatch longest_first(batch.begin(), batch.end());
  std::ranges::stable_sort(longest_first, std::greater(), &Example::tokens);
  std::vector<MicroBatch> hands(shares.size());
  std::vector<int64_t> tokens(shares.size());
  for (const Example& example : longest_first) {
    const auto finish = [&](size_t rank) {
      return static_cast<double>(tokens[rank] + example.tokens) / shares[rank];
    };
    size_t best = 0;
    for (size_t rank = 1; rank < shares.size(); ++rank) {
      if (finish(rank) < finish(best)) best = rank;
    }
    hands[best].push_back(example);
    tokens[best] += example.tokens;
  }
  return hands;
}

int64_t fewest_micro_batches(const MicroBatch& hand, MicroBatchLimits limits) {
  if (hand.empty()) return 1;
  int64_t tokens = 0;
  for (const Example& example : hand)
    tokens += std::min(example.tokens, limits.tokens);
  // Either limit may be too large for divide_up.
  return 1 + std::max((std::ssize(hand) - 1) / limits.examples, (tokens - 1) / limits.tokens);
}

// Gives each example in turn to the lightest of `count` micro-batches. Unset if they do not fit.
std::optional<std::vector<MicroBatch>> spread(const MicroBatch& hand, int64_t count,
                                              MicroBatchLimits limits) {
  using TokensAndIndex = std::pair<int64_t, int64_t>;
  std::priority_queue<TokensAndIndex, std::vector<TokensAndIndex>, std::greater<>> open;
  for (int64_t index = 0; index < count; ++index)
    open.emplace(0, index);
  std::vector<MicroBatch> parts(count);
  for (const Example& example : hand) {
    const auto [tokens, index] = open.top();
    open.pop();
    MicroBatch& part = parts[index];
    if (!part.empty() && tokens + example.tokens > limits.tokens) return std::nullopt;
    part.push_back(example);
    if (std::ssize(part) < limits.examples) open.emplace(tokens + example.tokens, index);
  }
  return parts;
}

}  // namespace

void check_batch_settings(const Dataset& data, const BatchSettings& settings) {
  if (settings.pack && data.has_preferences()) {
    throw InputError(R"(rows of "chosen" and "rejected" cannot be packed; leave out --pack)");
  }
}

BatchOrder::BatchOrder(std::span<const RowSummary> rows, const BatchSettings& settings,
                       int64_t max_length, const std::vector<bool>& is_left_out)
    : settings_(settings) {
  invariant(settings.batch_size > 0, "a batch has room");
  if (!std::in_range<uint32_t>(rows.size())) {
    throw InputError("the data has {} rows, and there must be fewer than 2^32", rows.size());
  }
  if (!settings.pack) examples_.reserve(rows.size());
  for (uint32_t index = 0; index < rows.size(); ++index) {
    const RowSummary& row = rows[index];
    if (row.targets == 0 || (!is_left_out.empty() && is_left_out[index])) continue;
    const bool joins = row.source == RowSource::pair
                           ? row.continues_record
                           : settings.pack && !examples_.empty() &&
                                 examples_.back().tokens + row.tokens <= max_length;
    Entry& example = joins ? examples_.back() : examples_.emplace_back(Entry{.begin = index});
    example.end = index + 1;
    example.tokens += row.tokens;
    example.targets += row.targets;
  }
}

int64_t BatchOrder::steps_per_epoch() const {
  if (examples_.empty()) return 0;
  return 1 + ((std::ssize(examples_) - 1) / settings_.batch_size);
}

int64_t BatchOrder::longest_example() const {
  return std::ranges::max(examples_, {}, &Entry::tokens).tokens;
}

std::vector<Example> BatchOrder::batch(int64_t steps_done) {
  order_epoch(steps_done / steps_per_epoch());
  const int64_t first = (steps_done % steps_per_epoch()) * settings_.batch_size;
  std::vector<Example> examples(std::min(settings_.batch_size, std::ssize(order_) - first));
  for (size_t index = 0; index < examples.size(); ++index) {
    const Entry& entry = examples_[order_[first + index]];
    examples[index] = {{entry.begin, entry.end}, entry.tokens, entry.targets};
  }
  return examples;
}

void BatchOrder::order_epoch(int64_t epoch) {
  if (epoch == ordered_epoch_) return;
  ordered_epoch_ = epoch;
  order_.resize(examples_.size());
  std::iota(order_.begin(), order_.end(), 0);
  if (!settings_.shuffle) return;

  // The standard fixes this engine's numbers, but not what std::shuffle makes of them. A resumed
  // run depends on the order, so it can never change.
  std::seed_seq seeds{settings_.seed, settings_.seed >> 32U, static_cast<uint64_t>(epoch)};
  std::mt19937_64 engine(seeds);
  for (size_t count = order_.size(); count > 1; --count) {
    std::swap(order_[count - 1], order_[engine() % count]);
  }
}

std::vector<MicroBatch> deal_batch(std::span<const Example> batch, std::span<const double> shares,
                                   int rank, MicroBatchLimits limits) {
  invariant(limits.examples > 0 && limits.tokens > 0, "a micro-batch has room");
  const std::vector<MicroBatch> hands = deal_to_ranks(batch, shares);
  int64_t count = 1;
  for (const MicroBatch& hand : hands)
    count = std::max(count, fewest_micro_batches(hand, limits));
  const auto fits = [&](const MicroBatch& hand) { return spread(hand, count, limits).has_value(); };
  while (!std::ranges::all_of(hands, fits))
    ++count;
  return *spread(hands.at(rank), count, limits);
}

}  // namespace shardlm
