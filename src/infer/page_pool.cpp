#include "infer/page_pool.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardlm {

int32_t PagePool::take(std::vector<int32_t>& wiped) {
  invariant(available() > 0, "a page is available");
  if (blank_.empty() && (std::ssize(pages_) == capacity_ || idle() > most_idle_)) evict_oldest();
  if (blank_.empty()) {
    blank_.push_back(static_cast<int32_t>(pages_.size()));
    pages_.emplace_back();
  }
  const int32_t page = blank_.back();
  blank_.pop_back();
  pages_[page].users = 1;
  if (std::exchange(pages_[page].needs_wiping, false)) wiped.push_back(page);
  return page;
}

std::optional<int32_t> PagePool::share(int32_t previous, std::span<const int32_t> tokens) {
  const auto entry = tree_.find(key_of(previous, tokens));
  if (entry == tree_.end()) return std::nullopt;
  add_user(entry->second);
  return entry->second;
}

int32_t PagePool::publish(int32_t page, int32_t previous, std::span<const int32_t> tokens) {
  const auto [entry, is_new] = tree_.try_emplace(key_of(previous, tokens), page);
  if (is_new) {
    pages_[page].in_tree = entry;
  } else {
    add_user(entry->second);
    release(page);
  }
  return entry->second;
}

void PagePool::release(int32_t page) {
  Page& state = pages_[page];
  invariant(state.users > 0, "only a user releases a page");
  if (--state.users > 0) return;
  if (state.in_tree) {
    state.in_idle = idle_.insert(idle_.end(), page);
  } else {
    blank_.push_back(page);
  }
}

void PagePool::forget_idle() {
  while (!idle_.empty()) {
    evict_oldest();
  }
}

void PagePool::distrust_unused() {
  forget_idle();
  for (const int32_t page : blank_) {
    pages_[page].needs_wiping = true;
  }
}

PagePool::Key PagePool::key_of(int32_t previous, std::span<const int32_t> tokens) {
  invariant(std::ssize(tokens) == page_tokens, "only a full page is shared");
  Key key{previous, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

void PagePool::add_user(int32_t page) {
  if (pages_[page].users++ == 0) idle_.erase(pages_[page].in_idle);
}

void PagePool::evict_oldest() {
  const int32_t page = idle_.front();
  idle_.pop_front();
  tree_.erase(*std::exchange(pages_[page].in_tree, std::nullopt));
  blank_.push_back(page);
}

}  // namespace shardlm
