// Guesses that a text goes on as it did where its last tokens stood before: in the prompt, in the
// reply, or in an earlier reply with the same cache salt.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "infer/speculate/guess.h"

namespace shardlm {

// Tokens, with the places of each one and of each three in a row, the latest first.
class TokenIndex {
 public:
  void push(int32_t token);
  std::span<const int32_t> tokens() const { return tokens_; }

  // Adds the ends of a few places that probably end as `context` does.
  void find(std::span<const int32_t> context, std::vector<int64_t>& ends) const;

 private:
  struct Chains {
    size_t length;
    std::unordered_map<uint64_t, int32_t> latest;
    std::vector<int32_t> previous;
  };

  std::vector<int32_t> tokens_;
  std::array<Chains, 2> chains_{{{.length = 3}, {.length = 1}}};
};

// The latest replies, in bounded memory.
class ReplyHistory {
 public:
  void add(const std::string& salt, std::span<const int32_t> reply);
  // Either may be null.
  std::array<const TokenIndex*, 2> find(const std::string& salt) const;

 private:
  // When the first is full it replaces the second.
  std::array<std::map<std::string, TokenIndex>, 2> generations_;
  int64_t tokens_ = 0;
};

// The end of a text. A copy can be taken on along a draft.
struct Trail {
  // The last tokens.
  std::vector<int32_t> context;
  // The place in the sequence that it last copied from, and how many tokens ago.
  std::optional<int64_t> source;
  int64_t age = 0;

  void push(int32_t token);
};

class Lookup {
 public:
  // The history must outlive it.
  Lookup(const ReplyHistory& history, std::string salt, std::span<const int32_t> prompt);

  // Notes in the trail where a good guess comes from.
  std::optional<Guess> guess(Trail& trail);

  void push(int32_t token);
  std::span<const int32_t> tokens() const { return own_.tokens(); }
  Trail& trail() { return trail_; }

 private:
  // A token that followed the same `length` tokens elsewhere.
  struct Match {
    int32_t token = 0;
    int64_t length = 0;
    // If it is in the sequence itself.
    std::optional<int64_t> place;
    // After a change, an edit takes up its source close to where it left it.
    bool is_near = false;
    double weight = 0;
  };

  void add_matches(const TokenIndex& index, const Trail& trail);

  const ReplyHistory& history_;
  std::string salt_;
  TokenIndex own_;
  Trail trail_;
  std::vector<int64_t> ends_;
  std::vector<Match> matches_;
};

}  // namespace shardlm
