// Puts Linear and Attention problems on a device and runs them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "unit/device/problems.h"
#include "unit/device/rig.h"

namespace shardlm::test {

Linear upload(Rig& rig, const LinearProblem& problem, Random& random);
// With weights that are there already.
Linear upload(Rig& rig, const LinearProblem& problem, const Matrix& weights);
Values solve(Rig& rig, const LinearProblem& problem, Random& random);

// Takes a problem's sequences through a cache of shuffled pages that are full of stale data.
class AttentionDriver {
 public:
  // Stores the positions before the wanted ones. `rig` and `problem` must outlive the driver.
  AttentionDriver(Rig& rig, const AttentionProblem& problem, Random& random);

  // Runs the next `tokens[s]` positions of each sequence s, which may be none. Steps with a key
  // share their tensors, so they must have equally many runs and tokens, and one longest run.
  void step(const std::vector<int64_t>& tokens, std::optional<int64_t> replay_key = {});

  int64_t remaining(int64_t sequence) const;
  // Laid out like the reference's.
  Values output() const;

 private:
  struct Piece {
    const Sequence* sequence = nullptr;
    const std::vector<int64_t>* pages = nullptr;
    Range positions;
  };

  Attention allocate(const std::vector<Piece>& pieces);
  void fill(Attention& kernel, const std::vector<Piece>& pieces);
  void store(const std::vector<Piece>& pieces);

  Rig* rig_;
  const AttentionProblem* problem_;
  int64_t page_count_ = 0;
  // The arguments that all steps share.
  Attention common_;
  std::optional<Attention> replayed_;
  // For each sequence.
  std::vector<std::vector<int64_t>> pages_;
  std::vector<Values> outputs_;
};

enum class Chunking { whole, token_by_token, mixed };

Values solve(Rig& rig, const AttentionProblem& problem, Chunking chunking, Random& random);

}  // namespace shardlm::test
