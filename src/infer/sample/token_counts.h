// The different tokens of a sequence, so that a penalty need not walk all of it at every step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace shardlm {

class TokenCounts {
 public:
  struct Count {
    int32_t id = 0;
    // 0 for one that is only in the prompt.
    int32_t in_reply = 0;
  };

  // Takes in the tokens that have been added since the last call.
  std::span<const Count> update(std::span<const int32_t> tokens, int64_t prompt_length) {
    for (; counted_ < std::ssize(tokens); ++counted_) {
      const auto [place, is_new] = places_.try_emplace(tokens[counted_], counts_.size());
      if (is_new) counts_.push_back({tokens[counted_]});
      if (counted_ >= prompt_length) ++counts_[place->second].in_reply;
    }
    return counts_;
  }

  // As of the last update. Null for a token that the sequence lacks.
  const Count* find(int32_t id) const {
    const auto place = places_.find(id);
    return place == places_.end() ? nullptr : &counts_[place->second];
  }

 private:
  std::vector<Count> counts_;
  std::unordered_map<int32_t, size_t> places_;
  int64_t counted_ = 0;
};

}  // namespace shardlm
