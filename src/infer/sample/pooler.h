// Makes one vector of a sequence's last hidden states. They come in the order of their positions,
// so its bits do not depend on the chunks in which the sequence was read.
#pragma once

#include <span>
#include <vector>

#include "formats/embedding_recipe.h"

namespace shardlm {

bool needs_every_state(std::span<const Pooling> poolings);

class Pooler {
 public:
  Pooler() = default;
  explicit Pooler(std::span<const Pooling> poolings)
      : poolings_(poolings.begin(), poolings.end()) {}

  void add(std::span<const float> state);
  std::vector<float> result() const;

 private:
  std::vector<Pooling> poolings_;
  // A state's width for each pooling.
  std::vector<double> values_;
  double count_ = 0;
};

}  // namespace shardlm
