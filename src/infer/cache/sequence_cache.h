// All that the layers remember of the sequences: pages, the windows of local layers and recurrent
// states. A sequence can go on from the end of another's page only where all three are at hand.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "infer/cache/cache_size.h"
#include "infer/cache/page_pool.h"
#include "infer/cache/recurrent_states.h"
#include "infer/cache/window_pages.h"

namespace shardlm {

// What a prefix has in the cache at one of its pages. A state is that at the page's end.
struct PrefixPiece {
  PieceKind kind = PieceKind::page;
  int64_t page_number = 0;
};

class SequenceCache {
 public:
  // `idle` is how much of each kind may take up memory only in case its tokens come again.
  SequenceCache(CacheShape shape, CacheSize size, CacheSize idle);

  // Of a sequence, so that they leave room for the likelier points of several.
  int64_t most_fallback_points() const { return most_fallback_points_; }

  // How many of the sequence's tokens need not be read: its own `cached`, or more. If a further
  // prefix is known but cannot be resumed, sequences part there, so that becomes a save point.
  int64_t find_resumable(Sequence& sequence) const;
  // Moves on to what find_resumable has just returned.
  void resume(Sequence& sequence, int64_t position);

  // What a sequence needs to be read. It gets the pages for all its tokens at once, so that none is
  // half read and then stuck.
  bool can_provide(const Sequence& sequence) const;
  void provide(Sequence& sequence, StepPlan& plan);

  // Takes room for its draft up to `end`, as far as any is free. Returns where that must end.
  int64_t stretch(Sequence& sequence, int64_t end, StepPlan& plan);

  // Lists what a run from the sequence's read() up to `end` uses. Returns where it must end,
  // which may be sooner, but is past its start.
  int64_t add_run(Sequence& sequence, int64_t end, StepPlan& plan);

  // Lets others find what the sequence's last run wrote, and releases what it has passed or taken
  // back.
  void publish(Sequence& sequence);
  void release(Sequence& sequence);

  // These four are for prefixes that no sequence has.

  // Extends `known` with the pages that hold the start of these tokens.
  void find_pages(std::span<const int32_t> tokens, const Owner& owner,
                  std::vector<int32_t>& known) const;
  // What a sequence needs beside so many pages, to go on from their end.
  std::vector<PrefixPiece> needed_to_resume(int64_t pages) const;
  // Its number in its pool. `pages` are the prefix's.
  std::optional<int32_t> find(PrefixPiece piece, std::span<const int32_t> pages) const;
  // Unless it is there, `fill` gets the number of a piece to write it in. Returns false if there is
  // no room, or a page that it depends on is gone.
  bool add(PrefixPiece piece, std::span<const int32_t> tokens, const Owner& owner,
           const std::function<void(int32_t)>& fill);

  void forget_idle();
  void distrust_unused();

  const PagePool& pages() const { return pages_; }
  CacheSize used() const;

 private:
  bool can_resume(std::span<const int32_t> pages) const;
  void weigh_other_branches(const Sequence& sequence);

  PagePool pages_;
  int64_t earlier_ids_;
  int64_t most_fallback_points_ = 0;
  std::optional<WindowPages> windows_;
  std::optional<RecurrentStates> states_;
  // The prefixes of the latest sequences that were released.
  std::deque<std::vector<PrefixId>> branches_;
};

}  // namespace shardlm
