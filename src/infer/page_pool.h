// The KV pages: who uses them, and which full ones can be found again by their tokens.
//
// A full page is known by its own tokens and by the page before it, so pages form a tree of
// prefixes, and a match is exact. One that nobody uses stays in the tree until its room is needed.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "device/storage.h"

namespace shardlm {

class PagePool {
 public:
  // What comes before a sequence's first page.
  static constexpr int32_t root = -1;

  // A page that was never used takes up no memory, so with more than `idle_pages` kept for their
  // tokens alone, one of those is used instead.
  PagePool(int64_t pages, int64_t idle_pages) : capacity_(pages), most_idle_(idle_pages) {}

  // A page for the caller alone. It is added to `wiped` if it must be zeroed first.
  int32_t take(std::vector<int32_t>& wiped);

  // The page that holds `tokens` after `previous`, if there is one. The caller is then a user.
  std::optional<int32_t> share(int32_t previous, std::span<const int32_t> tokens);

  // Lets others find a page that the caller has filled. Returns the page to use in its place, which
  // is another if one with these tokens came first.
  int32_t publish(int32_t page, int32_t previous, std::span<const int32_t> tokens);

  // A sequence releases its last page first, so that no page is evicted before those after it.
  void release(int32_t page);

  void forget_idle();

  // Forgets the idle pages, and has each page that is now unused zeroed before its next use.
  void distrust_unused();

  int64_t capacity() const { return capacity_; }
  int64_t idle() const { return std::ssize(idle_); }
  int64_t used() const { return std::ssize(pages_) - std::ssize(blank_) - idle(); }
  int64_t available() const { return capacity_ - used(); }

 private:
  using Key = std::pair<int32_t, std::array<int32_t, page_tokens>>;
  using Tree = std::map<Key, int32_t>;

  struct Page {
    int64_t users = 0;
    std::optional<Tree::iterator> in_tree;
    std::list<int32_t>::iterator in_idle;
    bool needs_wiping = false;
  };

  static Key key_of(int32_t previous, std::span<const int32_t> tokens);
  void add_user(int32_t page);
  void evict_oldest();

  int64_t capacity_;
  int64_t most_idle_;
  // Those that have ever been used.
  std::vector<Page> pages_;
  Tree tree_;
  // In the tree but unused, the longest unused first.
  std::list<int32_t> idle_;
  // Neither used nor in the tree.
  std::vector<int32_t> blank_;
};

}  // namespace shardlm
