#include "infer/speculate/lookup.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "base/integers.h"

namespace shardlm {
namespace {

constexpr size_t longest_match = 32;
constexpr int places_for_each_chain = 12;
constexpr int64_t generation_tokens = 131072;
constexpr int32_t end_of_reply = -1;

uint64_t hash_of(std::span<const int32_t> tokens) {
  uint64_t hash = 0;
  for (const int32_t token : tokens) {
    hash = (hash * 0x100000001B3U) + static_cast<uint32_t>(token);
  }
  return hash;
}

Range near_places(const Trail& trail) {
  if (!trail.source || trail.age > 32) return {};
  return {*trail.source, *trail.source + trail.age + 12};
}

}  // namespace

void TokenIndex::push(int32_t token) {
  tokens_.push_back(token);
  for (Chains& chains : chains_) {
    const auto last = std::span(tokens_).last(std::min(chains.length, tokens_.size()));
    chains.previous.push_back(
        std::exchange(chains.latest[hash_of(last)], static_cast<int32_t>(tokens_.size())));
  }
}

void TokenIndex::find(std::span<const int32_t> context, std::vector<int64_t>& ends) const {
  for (const Chains& chains : chains_) {
    const auto latest =
        chains.latest.find(hash_of(context.last(std::min(chains.length, context.size()))));
    int32_t end = latest == chains.latest.end() ? 0 : latest->second;
    for (int count = 0; end > 0 && count < places_for_each_chain; ++count) {
      ends.push_back(end);
      end = chains.previous[end - 1];
    }
  }
}

void ReplyHistory::add(const std::string& salt, std::span<const int32_t> reply) {
  if (tokens_ >= generation_tokens) {
    generations_[1] = std::exchange(generations_[0], {});
    tokens_ = 0;
  }
  TokenIndex& index = generations_[0][salt];
  for (const int32_t token : reply) {
    index.push(token);
  }
  index.push(end_of_reply);
  tokens_ += std::ssize(reply) + std::ssize(salt) + 1;
}

std::array<const TokenIndex*, 2> ReplyHistory::find(const std::string& salt) const {
  const auto find_in = [&](const auto& generation) {
    const auto entry = generation.find(salt);
    return entry == generation.end() ? nullptr : &entry->second;
  };
  return {find_in(generations_[0]), find_in(generations_[1])};
}

void Trail::push(int32_t token) {
  if (context.size() == longest_match) context.erase(context.begin());
  context.push_back(token);
  ++age;
}

Lookup::Lookup(const ReplyHistory& history, std::string salt, std::span<const int32_t> prompt)
    : history_(history), salt_(std::move(salt)) {
  for (const int32_t token : prompt) {
    push(token);
  }
}

void Lookup::push(int32_t token) {
  own_.push(token);
  trail_.push(token);
}

void Lookup::add_matches(const TokenIndex& index, const Trail& trail) {
  const std::span<const int32_t> tokens = index.tokens();
  const bool is_own = &index == &own_;
  const Range near = is_own ? near_places(trail) : Range{};
  ends_.clear();
  index.find(trail.context, ends_);
  for (int64_t end = near.begin; end < near.end; ++end) {
    ends_.push_back(end);
  }
  std::ranges::sort(ends_, std::greater{});
  ends_.erase(std::ranges::unique(ends_).begin(), ends_.end());

  for (const int64_t end : ends_) {
    if (end >= std::ssize(tokens) || tokens[end] == end_of_reply) continue;
    const auto backwards = trail.context | std::views::reverse;
    const int64_t length =
        std::ranges::mismatch(backwards, tokens.first(end) | std::views::reverse).in1 -
        backwards.begin();
    const bool is_near = near.contains(end);
    // With nothing in common, it may be that one token has replaced another.
    if (length == 0 && !(is_near && trail.age == 1 && end == near.begin + 1)) continue;
    const double evidence = static_cast<double>(length) + (is_near ? 1.5 : 0);
    matches_.push_back({tokens[end], length, is_own ? std::optional(end) : std::nullopt, is_near,
                        evidence * evidence * evidence});
  }
}

std::optional<Guess> Lookup::guess(Trail& trail) {
  matches_.clear();
  add_matches(own_, trail);
  for (const TokenIndex* earlier : history_.find(salt_)) {
    if (earlier != nullptr) add_matches(*earlier, trail);
  }
  if (matches_.empty()) return std::nullopt;

  // The matches vote, and the best of the winning token's speaks for it.
  std::ranges::stable_sort(matches_, {}, &Match::token);
  Match best;
  double best_votes = 0;
  double all_votes = 0;
  for (auto first = matches_.begin(); first != matches_.end();) {
    const auto alike =
        std::ranges::equal_range(first, matches_.end(), first->token, {}, &Match::token);
    double votes = 0;
    for (const Match& match : alike) {
      votes += match.weight;
    }
    all_votes += votes;
    if (votes > best_votes) {
      best_votes = votes;
      best = std::ranges::max(alike, {}, &Match::weight);
    }
    first = alike.end();
  }
  if (best.place && best.length >= (best.is_near ? 2 : 3)) {
    trail.source = best.place;
    trail.age = 0;
  }

  // For lengths of 0, 1, 2, 3, 4 to 7, 8 to 15, 16 to 31, and more.
  constexpr std::array if_near{0.25, 0.55, 0.7, 0.8, 0.84, 0.9, 0.96, 0.98};
  constexpr std::array if_far{0.1, 0.22, 0.45, 0.55, 0.75, 0.86, 0.92, 0.96};
  const auto length = static_cast<size_t>(best.length);
  const size_t level = length < 4 ? length : 1 + std::bit_width(length);
  const double share = best_votes / all_votes;
  return Guess{
      .token = best.token,
      .drafter = Drafter::lookup,
      .kind = static_cast<int>((4 * level) + (share < 0.8 ? 2 : 0) + (best.is_near ? 1 : 0)),
      .usual_chance = (best.is_near ? if_near : if_far).at(level) * share};
}

}  // namespace shardlm
