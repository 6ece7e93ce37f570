#include "infer/schedule/lone_plan.h"

#include <numeric>

#include "base/error.h"

namespace shardlm {
namespace {

std::vector<int32_t> count_up_to(int64_t end) {
  std::vector<int32_t> numbers(end);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

StepPlan lone_plan(std::span<const int32_t> tokens, int64_t position, CacheShape shape,
                   CacheSize size) {
  const int64_t pages = divide_up(position + std::ssize(tokens), page_tokens);
  invariant(pages <= size.pages, "a sequence fits the KV cache");
  StepPlan plan{.tokens = {tokens.begin(), tokens.end()},
                .runs = {{.tokens = static_cast<int32_t>(tokens.size()),
                          .position = static_cast<int32_t>(position)}},
                .pages = count_up_to(pages),
                .predicting = count_up_to(std::ssize(tokens))};
  if (shape.is_recurrent) plan.state_runs = {{.source = position == 0 ? no_slot : 0}};
  if (!shape.window) return plan;

  // The window pages serve as a ring.
  const int64_t first = shape.window->first_page(position);
  invariant(pages - first <= size.window_pages, "a step's windows fit their pages");
  plan.window_origins = {static_cast<int32_t>(-first)};
  for (int64_t page = first; page < pages; ++page) {
    plan.window_pages.push_back(static_cast<int32_t>(page % size.window_pages));
  }
  return plan;
}

}  // namespace shardlm
