// Decides which sequences' tokens go into each step, and which KV pages they get.
//
// Pages go to the oldest sequences first. When they run out, the youngest gives up its own and is
// read again later. Neither that nor a page shared with another sequence changes any result.
#pragma once

#include <limits>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "infer/page_pool.h"
#include "infer/step_plan.h"

namespace shardlm {

using SequenceId = int64_t;

struct Sequence {
  std::vector<int32_t> tokens;
  int64_t prompt_length = 0;
  // How many of the tokens have their keys and values in `pages`.
  int64_t cached = 0;
  std::vector<int32_t> pages;
  // How many of the pages others can share.
  int64_t published = 0;
  // Logits are wanted for each token from this one on, and always for the last.
  int64_t next_scored = std::numeric_limits<int64_t>::max();
  // Its next token has been asked for, and may be some steps in coming.
  bool awaits_token = false;
  // Once it has begun to be read: how many tokens were cached already.
  std::optional<int64_t> reused;
};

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
  Scheduler(StepLimits limits, PagePool pool) : limits_(limits), pool_(std::move(pool)) {}

  // With `scores_prompt`, each token of the prompt gives a prediction, not only the last.
  SequenceId add(std::span<const int32_t> prompt, bool scores_prompt = false);
  void append(SequenceId id, int32_t token);

  // Its full pages stay, for any later sequence that starts with the same tokens.
  void remove(SequenceId id);

  // After a sequence that was not finite has been removed. Attention gives no weight to what is
  // left in a page from before, but zero times NaN is not zero.
  void distrust_unused_pages() { pool_.distrust_unused(); }

  // Cuts every sequence back to its prompt, with nothing cached.
  void forget_progress();

  // Plans the next step, empty if no token is unread, and counts it as done. Appends its
  // predictions to `predicted`, where each one's index is its row of logits. With a `depth` of
  // several steps under way at a time, each takes a part of the work, so that there are as many.
  void plan_step(StepPlan& plan, std::vector<Prediction>& predicted, int64_t depth = 1);

  const Sequence& sequence(SequenceId id) const { return sequences_.at(id); }
  const PagePool& pool() const { return pool_; }
  int64_t free_pages() const { return pool_.available(); }
  int64_t preemptions() const { return preemptions_; }

 private:
  using Sequences = std::map<SequenceId, Sequence>;

  struct Budget {
    int64_t tokens = 0;
    int64_t logit_rows = 0;
  };

  // A sequence that has its pages, and how far the step is to read it.
  struct Turn {
    SequenceId id = 0;
    Sequence* sequence = nullptr;
    int64_t end = 0;

    int64_t unread() const { return std::ssize(sequence->tokens) - end; }
    void extend(Budget& budget);
  };

  void admit(int64_t places, StepPlan& plan);
  void reuse_pages(Sequence& sequence);
  bool can_share_next_page_soon(const Sequence& sequence) const;
  bool provide_pages(Sequences::iterator needy, StepPlan& plan);
  int64_t thin_out(int64_t depth);
  void divide(Budget budget);
  void publish_pages(Sequence& sequence);
  void release_pages(Sequence& sequence);

  StepLimits limits_;
  PagePool pool_;
  Sequences sequences_;
  SequenceId next_id_ = 0;
  int64_t preemptions_ = 0;
  std::vector<Turn> turns_;
};

}  // namespace shardlm
