// Decides which sequences' tokens go into each step, and which KV pages they get.
//
// The oldest sequences go first. When pages run out, the youngest gives up its own and is read
// again later, which changes none of its results.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "infer/step_plan.h"

namespace shardlm {

using SequenceId = int64_t;

struct Sequence {
  std::vector<int32_t> tokens;
  int64_t prompt_length = 0;
  // How many of the tokens have their keys and values in `pages`.
  int64_t cached = 0;
  std::vector<int32_t> pages;
};

class Scheduler {
 public:
  Scheduler(StepLimits limits, int64_t pages);

  SequenceId add(std::span<const int32_t> prompt);
  void append(SequenceId id, int32_t token);
  void remove(SequenceId id);

  // Gives a sequence a new prompt, and keeps what is cached of their common start.
  void restart(SequenceId id, std::span<const int32_t> prompt);

  // Cuts every sequence back to its prompt, with nothing cached.
  void forget_progress();

  // Plans the next step, empty if no token is unread, and counts it as done. Appends to
  // `predicted` each sequence that it reads to the end; its index there is its row of logits.
  void plan_step(StepPlan& plan, std::vector<SequenceId>& predicted);

  const Sequence& sequence(SequenceId id) const { return sequences_.at(id); }
  int64_t free_pages() const { return std::ssize(returned_pages_) + pages_ - next_fresh_page_; }

 private:
  using Sequences = std::map<SequenceId, Sequence>;

  bool provide_pages(Sequences::iterator needy);
  int32_t take_page();
  void cut_cache(Sequence& sequence, int64_t length);

  StepLimits limits_;
  int64_t pages_;
  // Returned pages are used first, since fresh ones take up no memory yet.
  std::vector<int32_t> returned_pages_;
  int32_t next_fresh_page_ = 0;
  Sequences sequences_;
  SequenceId next_id_ = 0;
};

}  // namespace shardlm
