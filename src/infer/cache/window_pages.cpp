#include "infer/cache/window_pages.h"

#include <algorithm>

namespace shardlm {

void WindowPages::resume(Sequence& sequence, const PagePool& tree) {
  release(sequence);
  HeldWindow& held = sequence.window;
  held.first = window_.first_page(sequence.cached);
  while (held.end() < sequence.published) {
    const PrefixId prefix = tree.prefix_of(sequence.pages[held.end()]);
    held.pages.push_back(pool_.share(pool_.find(prefix).value()));
  }
}

bool WindowPages::can_provide(const Sequence& sequence) const {
  return missing(sequence) <= pool_.available();
}

void WindowPages::provide(Sequence& sequence) {
  while (missing(sequence) > 0) {
    sequence.window.pages.push_back(pool_.take());
  }
}

int64_t WindowPages::stretch(Sequence& sequence, int64_t end) {
  HeldWindow& held = sequence.window;
  while (held.end() * page_tokens < end && pool_.available() > 0) {
    held.pages.push_back(pool_.take());
  }
  return std::min(end, held.end() * page_tokens);
}

void WindowPages::add_run(const Sequence& sequence, int64_t end, StepPlan& plan) const {
  const HeldWindow& held = sequence.window;
  plan.window_origins.push_back(static_cast<int32_t>(std::ssize(plan.window_pages) - held.first));
  plan.window_pages.insert(plan.window_pages.end(), held.pages.begin(),
                           held.pages.begin() + (divide_up(end, page_tokens) - held.first));
}

void WindowPages::publish(Sequence& sequence, int64_t page_number, PrefixId prefix) {
  int32_t& page = sequence.window.pages.at(page_number - sequence.window.first);
  page = pool_.publish(page, prefix);
  pool_.set_worth(page, (page_number + 1) * page_tokens);
}

void WindowPages::slide(Sequence& sequence) {
  HeldWindow& held = sequence.window;
  const int64_t passed = window_.first_page(sequence.cached) - held.first;
  for (const int32_t page : std::span(held.pages).first(passed)) {
    const auto point = sequence.save_points.upper_bound(held.first * page_tokens);
    const bool is_seen =
        point != sequence.save_points.end() && window_.first_page(*point) <= held.first;
    pool_.release(page, is_seen ? Eviction::last : Eviction::first);
    ++held.first;
  }
  held.pages.erase(held.pages.begin(), held.pages.begin() + passed);
}

void WindowPages::cut_back(Sequence& sequence) {
  for (HeldWindow& held = sequence.window; held.end() > sequence.needed_pages();) {
    pool_.release(held.pages.back());
    held.pages.pop_back();
  }
}

void WindowPages::release(Sequence& sequence) {
  for (const int32_t page : sequence.window.pages) {
    pool_.release(page);
  }
  sequence.window = {};
}

void WindowPages::weigh(const Sequence& sequence, const PagePool& tree) {
  int64_t next_likely = sequence.published * page_tokens;
  for (int64_t number = sequence.published - 1; number >= 0; --number) {
    const int64_t end = (number + 1) * page_tokens;
    if (sequence.is_likely_point(end)) next_likely = end;
    const std::optional<int32_t> page = pool_.find(tree.prefix_of(sequence.pages[number]));
    if (!page) continue;
    pool_.set_worth(*page, window_.first_page(next_likely) <= number ? next_likely : page_tokens);
  }
}

int64_t WindowPages::missing(const Sequence& sequence) const {
  const HeldWindow& held = sequence.window;
  return std::min(held.first + window_.pages(), sequence.needed_pages()) - held.end();
}

}  // namespace shardlm
