#include "infer/step_input.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace shardlm {
namespace {

constexpr int64_t run_fields = sizeof(Run) / sizeof(int32_t);

}  // namespace

StepInput::StepInput(Device& device, StepLimits limits, int64_t context)
    // Sequences may share pages, so each may list a whole context of them.
    : staged_((3 * limits.tokens) +
              ((run_fields + 1 + divide_up(context, page_tokens)) * limits.sequences)),
      memory_(device.allocate(std::ssize(staged_) * size_of(DType::i32), MemoryUse::dense)) {}

template <class Fill>
Tensor StepInput::add(int64_t rows, int64_t columns, const Fill& fill) {
  const int64_t first = staged_count_;
  staged_count_ += rows * columns;
  invariant(staged_count_ <= std::ssize(staged_), "a step is within the limits");
  fill(staged_.data() + first);
  return Tensor::dense(memory_.get() + (first * size_of(DType::i32)), DType::i32, rows, columns);
}

StepTensors StepInput::upload(Queue& queue, const StepPlan& plan) {
  const auto add_list = [&](const std::vector<int32_t>& list) {
    return add(1, std::ssize(list), [&](int32_t* target) { std::ranges::copy(list, target); });
  };
  const auto add_for_each_token = [&](const auto& value_at) {
    return add(1, std::ssize(plan.tokens), [&](int32_t* target) {
      for (const Run& run : plan.runs) {
        for (int32_t position = run.position; position < run.position + run.tokens; ++position) {
          *target++ = static_cast<int32_t>(value_at(run, position));
        }
      }
    });
  };

  staged_count_ = 0;
  StepTensors step{.first_logit_row = plan.first_logit_row};
  step.batch.longest_run = std::ranges::max(plan.runs, {}, &Run::tokens).tokens;
  step.batch.runs = add(std::ssize(plan.runs), run_fields, [&](int32_t* target) {
    std::ranges::copy(plan.runs, reinterpret_cast<Run*>(target));
  });
  step.ids = add_list(plan.tokens);
  step.positions = add_for_each_token([](const Run&, int32_t position) { return position; });
  step.batch.slots = add_for_each_token([&](const Run& run, int32_t position) {
    const int32_t page = plan.pages[run.first_page + (position / page_tokens)];
    return (page * page_tokens) + (position % page_tokens);
  });
  step.predicting = add_list(plan.predicting);
  step.batch.pages = add_list(plan.pages);

  queue.upload(Tensor::dense(staged_.data(), DType::i32, 1, staged_count_),
               Tensor::dense(memory_.get(), DType::i32, 1, staged_count_));
  return step;
}

}  // namespace shardlm
