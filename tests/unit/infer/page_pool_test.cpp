#include "infer/cache/page_pool.h"

#include <gmock/gmock.h>

#include <random>
#include <ranges>
#include <set>

namespace shardlm {
namespace {

using testing::IsEmpty;
using testing::UnorderedElementsAre;

std::vector<int32_t> page_of(int32_t token) {
  std::vector<int32_t> tokens(page_tokens, token);
  return tokens;
}

int32_t take(PagePool& pool) {
  std::vector<int32_t> wiped;
  return pool.take(wiped);
}

int32_t fill(PagePool& pool, int32_t previous, int32_t token) {
  return pool.publish(take(pool), previous, page_of(token));
}

TEST(PagePool, FindsAPageOnlyByAllItsTokensAndThePageBeforeIt) {
  PagePool pool(4, 4);
  const int32_t first = fill(pool, PagePool::root, 1);
  const int32_t second = fill(pool, first, 2);
  std::vector<int32_t> nearly = page_of(2);
  nearly.back() = 3;

  EXPECT_EQ(pool.share(first, page_of(2)), second);
  EXPECT_EQ(pool.share(first, nearly), std::nullopt);
  EXPECT_EQ(pool.share(PagePool::root, page_of(2)), std::nullopt);
}

TEST(PagePool, KeepsOneOfTwoPagesWithTheSameTokens) {
  PagePool pool(4, 4);
  const int32_t page = fill(pool, PagePool::root, 1);
  EXPECT_EQ(fill(pool, PagePool::root, 1), page);
  EXPECT_EQ(pool.used(), 1);
  pool.release(page);
  EXPECT_EQ(pool.used(), 1);
  pool.release(page);
  EXPECT_EQ(pool.used(), 0);
  EXPECT_EQ(pool.idle(), 1);
}

TEST(PagePool, EvictsThePageThatHasBeenIdleLongest) {
  PagePool pool(2, 2);
  const int32_t older = fill(pool, PagePool::root, 1);
  const int32_t newer = fill(pool, PagePool::root, 2);
  pool.release(older);
  pool.release(newer);
  pool.release(pool.share(PagePool::root, page_of(1)).value_or(newer));

  EXPECT_EQ(take(pool), newer);
  EXPECT_EQ(pool.share(PagePool::root, page_of(2)), std::nullopt);
  EXPECT_EQ(pool.share(PagePool::root, page_of(1)), older);
}

TEST(PagePool, TouchesNoNewPageWhileTooManyAreIdle) {
  PagePool pool(1000, 2);
  for (int32_t token = 0; token < 50; ++token) {
    const int32_t page = fill(pool, PagePool::root, token);
    EXPECT_LE(page, 2);
    pool.release(page);
  }
}

TEST(PagePool, HasADistrustedPageWipedOnce) {
  PagePool pool(3, 3);
  const int32_t idle = fill(pool, PagePool::root, 1);
  const int32_t blank = take(pool);
  const int32_t in_use = take(pool);
  pool.release(idle);
  pool.release(blank);
  pool.distrust_unused();
  pool.release(in_use);
  EXPECT_EQ(pool.share(PagePool::root, page_of(1)), std::nullopt);

  std::vector<int32_t> wiped;
  const std::array pages{pool.take(wiped), pool.take(wiped), pool.take(wiped)};
  EXPECT_THAT(wiped, UnorderedElementsAre(idle, blank));
  wiped.clear();
  for (const int32_t page : pages) {
    pool.release(page);
    pool.take(wiped);
  }
  EXPECT_THAT(wiped, IsEmpty());
}

// Chains of pages grow and end at random. Each page is filled with one of only two tokens, so that
// chains often start alike.
class RandomChains {
 public:
  explicit RandomChains(int seed) : random_(seed), pool_(2 + below(10), below(12)) {}

  void move() {
    Chain& chain = chains_.at(below(std::ssize(chains_)));
    if (pool_.available() > 0 && below(4) > 0) {
      grow(chain);
    } else {
      end(chain);
    }
    ASSERT_EQ(pool_.used(), std::ssize(held_pages()));
    ASSERT_LE(pool_.used() + pool_.idle(), pool_.capacity());
  }

 private:
  struct Chain {
    std::vector<int32_t> pages;
    std::vector<int32_t> tokens;
  };

  int64_t below(int64_t end) { return static_cast<int64_t>(random_() % end); }

  void grow(Chain& chain) {
    const int32_t previous = chain.pages.empty() ? PagePool::root : chain.pages.back();
    chain.tokens.push_back(static_cast<int32_t>(below(2)));
    const std::vector<int32_t> tokens = page_of(chain.tokens.back());
    std::optional<int32_t> page = below(2) == 0 ? pool_.share(previous, tokens) : std::nullopt;
    if (!page) {
      const int32_t own = take(pool_);
      ASSERT_FALSE(held_pages().contains(own));
      written_for_[own] = chain.tokens;
      page = pool_.publish(own, previous, tokens);
    }
    chain.pages.push_back(*page);
    ASSERT_EQ(written_for_.at(*page), chain.tokens);
  }

  void end(Chain& chain) {
    for (const int32_t page : std::views::reverse(chain.pages)) {
      pool_.release(page);
    }
    chain = {};
  }

  std::set<int32_t> held_pages() const {
    std::set<int32_t> pages;
    for (const Chain& chain : chains_) {
      pages.insert(chain.pages.begin(), chain.pages.end());
    }
    return pages;
  }

  std::mt19937 random_;
  PagePool pool_;
  std::array<Chain, 3> chains_;
  std::map<int32_t, std::vector<int32_t>> written_for_;
};

TEST(PagePool, NeverLosesAPageNorSharesOneBetweenDifferentPrefixes) {
  for (int seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(seed);
    RandomChains chains(seed);
    for (int move = 0; move < 300; ++move) {
      ASSERT_NO_FATAL_FAILURE(chains.move());
    }
  }
}

}  // namespace
}  // namespace shardlm
