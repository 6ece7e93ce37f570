// What an Engine runs its requests on: this rank's decoder, or the ranks of other processes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/split.h"
#include "infer/replier.h"
#include "runtime/recovery_status.h"
#include "serve/metrics.h"

namespace shardlm {

// What a rank holds: its stage's layers, and its part of each.
struct RankShard {
  Range layers;
  Range query_heads;
  Range kv_heads;
  Range mlp_rows;
  Range vocabulary_rows;
  int64_t weights_bytes = 0;
  // When every page is in use.
  int64_t kv_cache_bytes = 0;
};

struct EngineInfo {
  int64_t vocabulary = 0;
  // The most tokens of a prompt and its reply.
  int64_t context = 0;
  int64_t layers = 0;
  int64_t hidden = 0;
  // "q8"
  std::string weights;
  // "avx2", or a GPU's name.
  std::string device;
};

// With nothing to do, its step() waits for wake().
class Runner : public Replier {
 public:
  // With no request open: saves what is left to save, and releases the ranks.
  virtual void finish() = 0;
  virtual RunnerMetrics metrics() const = 0;

  // The rest are for any thread.
  virtual void wake() = 0;
  virtual const EngineInfo& info() const = 0;
  virtual std::vector<RankShard> shards() const = 0;
  // Set if it outlives lost ranks.
  virtual std::optional<RecoveryStatus> recovery() const { return std::nullopt; }
};

}  // namespace shardlm
