// The KV pages of layers that see a whole sequence.
//
// A full page is known by its own tokens and by the page before it, so pages form a tree of
// prefixes, and a match is exact. A first page is known by a salt too, so each salt has a tree of
// its own.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "device/storage.h"
#include "infer/cache/shared_pool.h"

namespace shardlm {

// Stands for all the tokens up to the end of a published page. No other prefix ever gets it.
using PrefixId = int64_t;

class PagePool {
 public:
  // What comes before a sequence's first page.
  static constexpr int32_t root = -1;

  PagePool(int64_t pages, int64_t idle_pages) : pool_(pages, idle_pages) {}

  // A page for the caller alone. It is added to `wiped` if it must be zeroed first.
  int32_t take(std::vector<int32_t>& wiped);

  // The page that holds `tokens` after `previous`, if there is one.
  std::optional<int32_t> find(int32_t previous, std::span<const int32_t> tokens,
                              std::string_view salt = {}) const;
  // The same, and the caller is then a user.
  std::optional<int32_t> share(int32_t previous, std::span<const int32_t> tokens,
                               std::string_view salt = {});

  // Lets others find a page that the caller has filled. Returns the page to use in its place, which
  // is another if one with these tokens came first.
  int32_t publish(int32_t page, int32_t previous, std::span<const int32_t> tokens,
                  std::string_view salt = {});
  // Adds a page that nobody uses after a prefix's `earlier` ones, and has `fill` write all of it.
  // Returns false if there is no room.
  bool add_idle(std::span<const int32_t> earlier, std::span<const int32_t> tokens,
                std::string_view salt, const std::function<void(int32_t)>& fill);
  PrefixId prefix_of(int32_t page) const { return pages_[page].prefix; }

  // A sequence releases its last page first, so that no page is evicted before those after it.
  void release(int32_t page) { pool_.release(page); }

  void forget_idle() { pool_.forget_idle(); }

  // Forgets the idle pages, and has each page that is now unused zeroed before its next use.
  void distrust_unused();

  bool is_used(int32_t page) const { return pool_.users(page) > 0; }
  int64_t capacity() const { return pool_.capacity(); }
  int64_t idle() const { return pool_.idle(); }
  int64_t used() const { return pool_.used(); }
  int64_t available() const { return pool_.available(); }

 private:
  using Key = std::tuple<int32_t, std::string, std::array<int32_t, page_tokens>>;

  struct Page {
    PrefixId prefix = 0;
    bool needs_wiping = false;
  };

  static Key key_of(int32_t previous, std::span<const int32_t> tokens, std::string_view salt);

  SharedPool<Key> pool_;
  // Those that have ever been used.
  std::vector<Page> pages_;
  PrefixId next_prefix_ = 0;
};

}  // namespace shardlm
