// Numbered pieces of the cache: who uses them, and which ones can be found again by a key. One that
// nobody uses can still be found, until its room is needed.
//
// The newer half of those is never evicted. Of the older half, the one of least worth goes, and a
// part of its worth is taken off all the others' (as in GreedyDual). So a long conversation
// outlasts many short requests, but not for ever. Among pieces of one worth, that is the longest
// unused.
#pragma once

#include <algorithm>
#include <cstdint>
#include <list>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/integers.h"

namespace shardlm {

// Where a piece goes among those that nobody uses. The first is the next to be evicted, whatever
// its worth.
enum class Eviction { first, last };

template <class Key>
class SharedPool {
 public:
  // A piece that was never used takes up no memory, so with more than `most_idle` kept for their
  // keys alone, one of those is used instead.
  SharedPool(int64_t capacity, int64_t most_idle) : capacity_(capacity), most_idle_(most_idle) {}

  // A piece for the caller alone.
  int32_t take() {
    invariant(available() > 0, "a piece of the cache is available");
    if (blank_.empty() && (std::ssize(pieces_) == capacity_ || idle() > most_idle_)) {
      evict();
    }
    if (blank_.empty()) {
      blank_.push_back(static_cast<int32_t>(pieces_.size()));
      pieces_.emplace_back();
    }
    const int32_t piece = blank_.back();
    blank_.pop_back();
    pieces_[piece] = {.users = 1};
    return piece;
  }

  std::optional<int32_t> find(const Key& key) const {
    const auto entry = index_.find(key);
    return entry == index_.end() ? std::nullopt : std::optional(entry->second);
  }

  // Makes the caller a user of a piece that it has found.
  int32_t share(int32_t piece) {
    if (pieces_[piece].users++ == 0) idle_.erase(pieces_[piece].in_idle);
    return piece;
  }

  // Lets others find a piece that the caller has filled. Returns the piece to use in its place,
  // which is another if one with this key came first.
  int32_t publish(int32_t piece, const Key& key) {
    const auto [entry, is_new] = index_.try_emplace(key, piece);
    if (is_new) {
      pieces_[piece].in_index = entry;
      return piece;
    }
    release(piece);
    return share(entry->second);
  }

  // Undoes publish().
  void withdraw(int32_t piece) {
    Piece& state = pieces_[piece];
    index_.erase(*std::exchange(state.in_index, std::nullopt));
    if (state.users > 0) return;
    idle_.erase(state.in_idle);
    blank_.push_back(piece);
  }

  void release(int32_t piece, Eviction eviction = Eviction::last) {
    Piece& state = pieces_[piece];
    invariant(state.users > 0, "only a user releases a piece of the cache");
    if (--state.users > 0) return;
    if (state.in_index) {
      state.priority = eviction == Eviction::last ? floor_ + state.worth : unwanted;
      state.in_idle = idle_.insert(eviction == Eviction::last ? idle_.end() : idle_.begin(), piece);
    } else {
      blank_.push_back(piece);
    }
  }

  // Any positive number, such as the tokens that it may spare from being read.
  void set_worth(int32_t piece, int64_t worth) {
    Piece& state = pieces_[piece];
    state.worth = worth;
    if (state.priority != unwanted) state.priority = floor_ + worth;
  }

  // Unlike that, it leaves the piece as old as it is.
  void limit_worth(int32_t piece, int64_t most) {
    Piece& state = pieces_[piece];
    const int64_t excess = std::max<int64_t>(0, state.worth - most);
    state.worth -= excess;
    if (state.priority >= excess) state.priority -= excess;
  }

  void forget_idle() {
    while (!idle_.empty()) {
      withdraw(idle_.front());
    }
  }

  // Adds a piece that nobody uses, and that `fill` has written. Returns false if there is no room.
  template <class Fill>
  bool add_idle(const Key& key, int64_t worth, const Fill& fill) {
    if (available() == 0) return false;
    const int32_t blank = take();
    fill(blank);
    const int32_t piece = publish(blank, key);
    set_worth(piece, worth);
    release(piece);
    return true;
  }

  int64_t users(int32_t piece) const { return pieces_[piece].users; }
  int64_t capacity() const { return capacity_; }
  bool keeps_idle() const { return most_idle_ > 0; }
  int64_t idle() const { return std::ssize(idle_); }
  int64_t used() const { return std::ssize(pieces_) - std::ssize(blank_) - idle(); }
  int64_t available() const { return capacity_ - used(); }

 private:
  using Index = std::map<Key, int32_t>;

  struct Piece {
    int64_t users = 0;
    int64_t worth = 1;
    // While it is idle.
    int64_t priority = 0;
    std::optional<typename Index::iterator> in_index;
    std::list<int32_t>::iterator in_idle;
  };

  static constexpr int64_t unwanted = -1;

  void evict() {
    // As many as a request or two leave behind.
    constexpr int64_t least_spared = 8;
    constexpr int64_t most_compared = 512;
    const int64_t spared = std::max(idle() / 2, least_spared);
    const auto end =
        std::next(idle_.begin(), std::clamp<int64_t>(idle() - spared, 1, most_compared));
    const int32_t piece = *std::ranges::min_element(
        idle_.begin(), end, {}, [&](int32_t each) { return pieces_[each].priority; });
    if (pieces_[piece].priority != unwanted) floor_ += pieces_[piece].worth / spared;
    withdraw(piece);
  }

  int64_t capacity_;
  int64_t most_idle_;
  // What has been taken off all pieces' worth, and so is added to a new one's.
  int64_t floor_ = 0;
  // Those that have ever been used.
  std::vector<Piece> pieces_;
  Index index_;
  // In the index but unused.
  std::list<int32_t> idle_;
  // Neither used nor in the index.
  std::vector<int32_t> blank_;
};

}  // namespace shardlm
