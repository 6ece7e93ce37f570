#include "infer/step/step_input.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shardlm {
namespace {

constexpr int64_t run_fields = sizeof(Run) / sizeof(int32_t);
constexpr int64_t state_fields = sizeof(StateRun) / sizeof(int32_t);

template <class ValueAt>
void fill_for_each_token(std::span<const Run> runs, int32_t* target, const ValueAt& value_at) {
  for (const Run& run : runs) {
    for (int32_t position = run.position; position < run.position + run.tokens; ++position) {
      *target++ = static_cast<int32_t>(value_at(run, position));
    }
  }
}

}  // namespace

StepInput::StepInput(Device& device, StepLimits limits, int64_t context, bool lists_predicting)
    : lists_predicting_(lists_predicting),
      // Sequences may share pages, so each may list a whole context of them, of both kinds.
      staged_((5 * limits.tokens) + limits.spare_rows +
              (lists_predicting ? ((2 * run_fields) + 1) * limits.logit_rows() : 0) +
              (((2 * (run_fields + divide_up(context, page_tokens))) + state_fields + 1) *
               limits.sequences)),
      memory_(device.allocate(std::ssize(staged_) * size_of(DType::i32), MemoryUse::dense)) {}

template <class Fill>
Tensor StepInput::add(int64_t rows, int64_t columns, const Fill& fill) {
  const int64_t first = staged_count_;
  staged_count_ += rows * columns;
  invariant(staged_count_ <= std::ssize(staged_), "a step is within the limits");
  fill(staged_.data() + first);
  return Tensor::dense(memory_.get() + (first * size_of(DType::i32)), DType::i32, rows, columns);
}

Batch StepInput::add_batch(std::span<const Run> runs, std::span<const int32_t> pages,
                           int64_t offset) {
  const auto slot_at = [&](const Run& run, int32_t position) {
    const int32_t page = pages[run.first_page - offset + (position / page_tokens)];
    return (page * page_tokens) + (position % page_tokens);
  };
  return {.runs = add(
              std::ssize(runs), run_fields,
              [&](int32_t* target) { std::ranges::copy(runs, reinterpret_cast<Run*>(target)); }),
          .slots = add(1, runs.back().first_token + runs.back().tokens,
                       [&](int32_t* target) { fill_for_each_token(runs, target, slot_at); }),
          .longest_run = std::ranges::max(runs, {}, &Run::tokens).tokens};
}

Tensor StepInput::add_positions(std::span<const Run> runs, int32_t lead) {
  return add(1, runs.back().first_token + runs.back().tokens, [&](int32_t* target) {
    fill_for_each_token(runs, target,
                        [&](const Run&, int32_t position) { return position + lead; });
  });
}

// Nothing is stored for them again, so they need no slots.
Batch StepInput::add_predicting(std::span<const Run> runs, std::span<const int32_t> predicting) {
  predicting_runs_.clear();
  for (int32_t row = 0; row < std::ssize(predicting); ++row) {
    const int32_t token = predicting[row];
    const Run& run = *(std::ranges::upper_bound(runs, token, {}, &Run::first_token) - 1);
    if (row > 0 && token > run.first_token && predicting[row - 1] == token - 1) {
      ++predicting_runs_.back().tokens;
    } else {
      predicting_runs_.push_back({row, 1, run.position + token - run.first_token, run.first_page});
    }
  }
  const auto copy = [&](int32_t* target) {
    std::ranges::copy(predicting_runs_, reinterpret_cast<Run*>(target));
  };
  return {.runs = add(std::ssize(predicting_runs_), run_fields, copy),
          .longest_run = std::ranges::max(predicting_runs_, {}, &Run::tokens).tokens};
}

StepTensors StepInput::upload(Queue& queue, const StepPlan& plan, int32_t rope_lead) {
  const auto add_list = [&](const std::vector<int32_t>& list) {
    return add(1, std::ssize(list), [&](int32_t* target) { std::ranges::copy(list, target); });
  };

  staged_count_ = 0;
  StepTensors step{.batch = add_batch(plan.runs, plan.pages, 0),
                   .first_logit_row = plan.first_logit_row};
  step.earlier_ids = plan.earlier_ids;
  step.adapters = plan.adapters;
  step.ids = add_list(plan.tokens);
  step.positions = add_positions(plan.runs, rope_lead);
  step.predicting = add_list(plan.predicting);
  step.hidden_rows = add_list(plan.hidden_rows);
  step.state_runs = add(std::ssize(plan.state_runs), state_fields, [&](int32_t* target) {
    std::ranges::copy(plan.state_runs, reinterpret_cast<StateRun*>(target));
  });
  if (!plan.window_origins.empty()) {
    local_runs_ = plan.runs;
    for (size_t run = 0; run < local_runs_.size(); ++run) {
      local_runs_[run].first_page =
          static_cast<int32_t>(plan.pages.size()) + plan.window_origins[run];
    }
    step.local_batch = add_batch(local_runs_, plan.window_pages, std::ssize(plan.pages));
  }
  if (lists_predicting_ && !plan.predicting.empty()) {
    if (!plan.window_origins.empty()) {
      step.predicting_local_batch = add_predicting(local_runs_, plan.predicting);
    }
    step.predicting_batch = add_predicting(plan.runs, plan.predicting);
    step.predicting_positions = add_positions(predicting_runs_, rope_lead);
  }
  // One table for both kinds of pages, since only the last tensor may vary in length.
  step.batch.pages =
      add(1, std::ssize(plan.pages) + std::ssize(plan.window_pages), [&](int32_t* target) {
        std::ranges::copy(plan.window_pages, std::ranges::copy(plan.pages, target).out);
      });
  for (Batch* batch : {&step.local_batch, &step.predicting_batch, &step.predicting_local_batch}) {
    batch->pages = step.batch.pages;
  }

  queue.upload(Tensor::dense(staged_.data(), DType::i32, 1, staged_count_),
               Tensor::dense(memory_.get(), DType::i32, 1, staged_count_));
  return step;
}

}  // namespace shardlm
