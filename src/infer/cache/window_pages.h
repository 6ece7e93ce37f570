// The KV pages of local layers, which a sequence holds only while its window is on them.
//
// A full one can be found by its prefix. Those that a save point sees are kept the longest.
#pragma once

#include <span>

#include "infer/cache/cache_size.h"
#include "infer/cache/page_pool.h"
#include "infer/cache/sequence.h"
#include "infer/step/step_plan.h"

namespace shardlm {

class WindowPages {
 public:
  WindowPages(Window window, int64_t pages, int64_t idle_pages)
      : window_(window), pool_(pages, idle_pages) {}

  // For a sequence whose `cached` has just moved on to the end of a prefix that has its window.
  void resume(Sequence& sequence, const PagePool& tree);

  // A sequence gets the pages of one window, which take it at least to the end of a page.
  bool can_provide(const Sequence& sequence) const;
  void provide(Sequence& sequence);
  // Takes more for a run up to `end`, as far as there are any. Returns where it must end.
  int64_t stretch(Sequence& sequence, int64_t end);
  void add_run(const Sequence& sequence, int64_t end, StepPlan& plan) const;

  void publish(Sequence& sequence, int64_t page_number, PrefixId prefix);
  // Releases the pages that the next token cannot see.
  void slide(Sequence& sequence);
  // Releases those that only a draft reached.
  void cut_back(Sequence& sequence);
  void release(Sequence& sequence);
  // For a sequence that ends: which of the pages on its way are worth keeping.
  void weigh(const Sequence& sequence, const PagePool& tree);

  Window window() const { return window_; }
  SharedPool<PrefixId>& pool() { return pool_; }
  const SharedPool<PrefixId>& pool() const { return pool_; }
  void forget_idle() { pool_.forget_idle(); }
  int64_t used() const { return pool_.used(); }

 private:
  int64_t missing(const Sequence& sequence) const;

  Window window_;
  SharedPool<PrefixId> pool_;
};

}  // namespace shardlm
