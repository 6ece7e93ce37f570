// Decides which sequences' tokens go into each step, and which of them get room in the cache.
//
// The sequences stand in a line: each group's oldest by age, then each group's second, and so on.
// Places in a step and room go to its front. When room runs out, the last gives up its own and is
// read again later. With more groups than places, their oldest sequences take turns, and keep their
// room meanwhile. None of that, nor what is shared with another sequence, changes any result.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <vector>

#include "infer/cache/sequence_cache.h"
#include "infer/step/step_plan.h"

namespace shardlm {

// What a row of logits is for. The token at `position` is there already if a prompt is being
// scored.
struct Prediction {
  SequenceId sequence = 0;
  int64_t position = 0;
  bool operator==(const Prediction&) const = default;
};

// The tokens that a step reads of prompts this long in all, with `depth` steps under way.
int64_t pipelined_chunk(int64_t prompt_tokens, int64_t depth);

class Scheduler {
 public:
  using Sequences = std::map<SequenceId, Sequence>;
  using OnRemove = std::function<void(SequenceId, const Sequence&)>;

  Scheduler(StepLimits limits, SequenceCache cache) : limits_(limits), cache_(std::move(cache)) {}

  // With `scores_prompt`, each token of the prompt gives a prediction, not only the last.
  SequenceId add(std::span<const int32_t> prompt, bool scores_prompt = false, Owner owner = {});
  // If the token is the next of the draft, and that has been read, the sequence goes on awaiting
  // the token after it. Otherwise all that is left of the draft is taken back.
  void append(SequenceId id, int32_t token);
  // Adds to the draft. A step reads as much of it as it has room for, and predicts at each token.
  void propose(SequenceId id, int32_t token);
  void drop_draft(SequenceId id);
  // For a device whose rounding follows what else is in a step, and which steps filled a page.
  // From now on a draft is read only where it can change neither.
  void confine_drafts() { confines_drafts_ = true; }
  // Beside another sequence, even one that waits, a draft would change which tokens share a step.
  bool allows_drafts() const { return !confines_drafts_ || sequences_.size() == 1; }
  // The longest draft that the next step could read, as things stand.
  int64_t draft_room(const Sequence& sequence) const;
  std::span<const TokenCounts::Count> count_tokens(SequenceId id);

  // Its full pages and saved states stay, for any later sequence that starts with the same tokens.
  void remove(SequenceId id);
  // It sees each sequence for the last time, with all that it leaves published.
  void set_on_remove(OnRemove watch) { on_remove_ = std::move(watch); }

  // After a sequence that was not finite has been removed. Attention gives no weight to what is
  // left in a page from before, but zero times NaN is not zero.
  void distrust_unused_pages() { cache_.distrust_unused(); }

  // For one whose draft was not finite. It is read again, in clean pages.
  void restart(SequenceId id);

  // Cuts every sequence back to its prompt, with nothing cached.
  void forget_progress();

  // Plans the next step, empty if no token is unread, and counts it as done. Appends its
  // predictions to `predicted`, where each one's index is its row of logits. With a `depth` of
  // several steps under way at a time, each takes a part of the work, so that there are as many.
  void plan_step(StepPlan& plan, std::vector<Prediction>& predicted, int64_t depth = 1);

  // Whose runs the last plan has.
  std::span<const SequenceId> planned() const { return planned_; }

  bool has(SequenceId id) const { return sequences_.contains(id); }
  const Sequence& sequence(SequenceId id) const { return sequences_.at(id); }
  const Sequences& sequences() const { return sequences_; }
  // Whether a sequence of the last step is in the middle of its prompt.
  bool is_reading_prompt() const;
  const SequenceCache& cache() const { return cache_; }
  SequenceCache& cache() { return cache_; }
  const PagePool& pool() const { return cache_.pages(); }
  int64_t free_pages() const { return pool().available(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  struct Budget {
    int64_t tokens = 0;
    int64_t logit_rows = 0;
  };

  // A sequence that has its room, and how far the step is to read it.
  struct Turn {
    SequenceId id = 0;
    Sequence* sequence = nullptr;
    int64_t end = 0;

    int64_t unread() const { return std::ssize(sequence->tokens) - end; }
    void extend(Budget& budget);
  };

  void line_up();
  void admit(int64_t places, StepPlan& plan);
  bool waits_for_an_older(const Sequence& sequence, int64_t resumable);
  bool make_room(size_t place_in_line);
  int64_t thin_out(int64_t depth);
  void divide(Budget& budget);
  void add_drafts(Budget budget, StepPlan& plan);
  void add_run(const Turn& turn, StepPlan& plan, std::vector<Prediction>& predicted);

  StepLimits limits_;
  SequenceCache cache_;
  OnRemove on_remove_;
  bool confines_drafts_ = false;
  Sequences sequences_;
  // Emptied when a sequence comes or goes, and made again for the next step.
  std::vector<Sequences::value_type*> line_;
  // So many at its front are each the oldest of a group.
  size_t groups_ = 0;
  int64_t steps_ = 0;
  SequenceId next_id_ = 0;
  int64_t preemptions_ = 0;
  std::vector<Turn> turns_;
  std::vector<SequenceId> planned_;
};

}  // namespace shardlm
