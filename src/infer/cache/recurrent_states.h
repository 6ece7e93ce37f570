// The slots of recurrent layers: one for each running sequence, and the rest for saved states,
// which can be found by their prefix.
//
// A state is saved at each save point, and at the last end of a page in any other run. One of the
// second kind is the first to be evicted, unless its sequence stops before it saves another.
#pragma once

#include "infer/cache/page_pool.h"
#include "infer/cache/sequence.h"
#include "infer/step/step_plan.h"

namespace shardlm {

class RecurrentStates {
 public:
  // With no `idle_slots`, nothing is saved.
  RecurrentStates(int64_t slots, int64_t idle_slots) : pool_(slots, idle_slots) {}

  void resume(Sequence& sequence, PrefixId prefix);

  bool can_provide(const Sequence& sequence) const;
  void provide(Sequence& sequence);
  // How far a draft may reach. It stops short of a page's end, where a state may have to be saved.
  static int64_t draft_limit(const Sequence& sequence);
  // Plans a run up to `end`, or less if that passes two save points or a fallback point. Returns
  // where it ends.
  int64_t add_run(Sequence& sequence, int64_t end, StepPlan& plan);

  // Between steps, after the sequence's full pages have been published in `tree`.
  void publish(Sequence& sequence, const PagePool& tree);
  // Before its pages are released.
  void release(Sequence& sequence, const PagePool& tree);

  SharedPool<PrefixId>& pool() { return pool_; }
  const SharedPool<PrefixId>& pool() const { return pool_; }
  void forget_idle() { pool_.forget_idle(); }
  int64_t used() const { return pool_.used(); }

 private:
  std::optional<int32_t> last_published(const Sequence& sequence, const PagePool& tree) const;
  void weigh(const Sequence& sequence, const PagePool& tree);
  void let_go(int32_t& slot);

  SharedPool<PrefixId> pool_;
};

}  // namespace shardlm
