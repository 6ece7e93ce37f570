// A sequence's tokens, how far they have been read, and what it holds of the cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "device/kernels.h"
#include "infer/sample/token_counts.h"
#include "model/parameter.h"

namespace shardlm {

using SequenceId = int64_t;

// The next turn of a chat may spell this many of a prompt's last tokens differently.
constexpr int64_t rewritten_tokens = 16;

// Whose a sequence is.
struct Owner {
  // Places and room go to each group's first sequence, then to each one's second, and so on.
  int64_t group = 0;
  // Only sequences with the same salt and the same adapter share what is cached.
  std::string cache_salt;
  AdapterId adapter = 0;

  // The two, as PagePool takes them.
  std::string cache_tree() const { return std::to_string(adapter) + ':' + cache_salt; }
};

// The pages of the local layers, from the sequence's page number `first` on.
struct HeldWindow {
  int64_t first = 0;
  std::vector<int32_t> pages;

  int64_t end() const { return first + std::ssize(pages); }
};

// The slots of the recurrent layers.
struct HeldStates {
  int32_t own = no_slot;
  // The position of the state that the next run starts from. Later tokens are in its journal.
  int64_t settled = 0;
  // A saved state that the next run starts from, in place of `own`.
  int32_t source = no_slot;
  // Whether that run has been planned.
  bool has_left_source = false;
  // What the last run saved, until it is published.
  int32_t saved = no_slot;
  int64_t saved_at = 0;
  // The position of the latest state that was published, or 0.
  int64_t published_at = 0;
};

struct Sequence {
  std::vector<int32_t> tokens;
  int64_t prompt_length = 0;
  Owner owner;
  // Brought up to date only when a penalty needs it.
  TokenCounts counts;
  // How many of the tokens the cache has taken in.
  int64_t cached = 0;
  // Guesses at the tokens that follow, and how many of those the cache has taken in too.
  std::vector<int32_t> draft;
  int64_t cached_drafts = 0;
  // Until the next step is planned: its last token was drafted, and so is in the cache already.
  bool ends_in_draft = false;
  std::vector<int32_t> pages;
  // How many of the pages others can share.
  int64_t published = 0;
  HeldWindow window;
  HeldStates states;
  // Ends of pages, as positions, from which another sequence may go on.
  std::set<int64_t> save_points;
  // Those of them that are only there in case a prompt differs further from its end than is usual.
  std::set<int64_t> fallback_points;
  // Logits are wanted for each token from this one on, and always for the last.
  int64_t next_scored = std::numeric_limits<int64_t>::max();
  // The last step in which it had a place, counted from 1.
  int64_t last_turn = 0;
  // Its next token has been asked for, and may be some steps in coming.
  bool awaits_token = false;
  // Once it has begun to be read: how many tokens were cached already.
  std::optional<int64_t> reused;
  // How many drafted tokens have been read in all, and how many of those proved right.
  int64_t drafted = 0;
  int64_t accepted = 0;

  void expect_to_resume_at(int64_t position) {
    save_points.insert(position);
    fallback_points.erase(position);
  }
  bool is_likely_point(int64_t position) const {
    return save_points.contains(position) && !fallback_points.contains(position);
  }
  // The draft follows the tokens.
  int32_t token_at(int64_t position) const {
    return position < std::ssize(tokens) ? tokens[position] : draft[position - std::ssize(tokens)];
  }
  // Where its next run starts.
  int64_t read() const { return cached + cached_drafts; }
  // The first token whose logits are wanted. It has to be read, even if it is in some page.
  int64_t first_predicting() const { return std::min(next_scored, std::ssize(tokens) - 1); }
  int64_t needed_pages() const { return divide_up(std::ssize(tokens), page_tokens); }
};

// The last end of a page that is not past `position`.
constexpr int64_t page_boundary(int64_t position) {
  return position / page_tokens * page_tokens;
}

}  // namespace shardlm
