#include "infer/cache/page_pool.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"

namespace shardlm {

int32_t PagePool::take(std::vector<int32_t>& wiped) {
  const int32_t page = pool_.take();
  if (page == std::ssize(pages_)) pages_.emplace_back();
  pages_[page].prefix = next_prefix_++;
  if (std::exchange(pages_[page].needs_wiping, false)) wiped.push_back(page);
  return page;
}

std::optional<int32_t> PagePool::find(int32_t previous, std::span<const int32_t> tokens,
                                      std::string_view salt) const {
  return pool_.find(key_of(previous, tokens, salt));
}

std::optional<int32_t> PagePool::share(int32_t previous, std::span<const int32_t> tokens,
                                       std::string_view salt) {
  const std::optional<int32_t> page = find(previous, tokens, salt);
  if (page) pool_.share(*page);
  return page;
}

int32_t PagePool::publish(int32_t page, int32_t previous, std::span<const int32_t> tokens,
                          std::string_view salt) {
  return pool_.publish(page, key_of(previous, tokens, salt));
}

bool PagePool::add_idle(std::span<const int32_t> earlier, std::span<const int32_t> tokens,
                        std::string_view salt, const std::function<void(int32_t)>& fill) {
  // So that none of them makes the room, and all outlast the new one.
  for (const int32_t page : earlier) {
    pool_.share(page);
  }
  const bool has_room = available() > 0;
  if (has_room) {
    std::vector<int32_t> overwritten;
    const int32_t page = take(overwritten);
    fill(page);
    release(publish(page, earlier.empty() ? root : earlier.back(), tokens, salt));
  }
  for (const int32_t page : std::views::reverse(earlier)) {
    release(page);
  }
  return has_room;
}

void PagePool::distrust_unused() {
  forget_idle();
  for (int32_t page = 0; page < std::ssize(pages_); ++page) {
    if (pool_.users(page) == 0) pages_[page].needs_wiping = true;
  }
}

PagePool::Key PagePool::key_of(int32_t previous, std::span<const int32_t> tokens,
                               std::string_view salt) {
  invariant(std::ssize(tokens) == page_tokens, "only a full page is shared");
  Key key{previous, std::string(previous == root ? salt : ""), {}};
  std::ranges::copy(tokens, std::get<2>(key).begin());
  return key;
}

}  // namespace shardlm
