// The one mechanism behind every strategy: flat buffers that are gathered for use, and gradients
// that are summed to their owners. Every rank makes the same calls in the same order.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/progress.h"
#include "comm/comm_stream.h"
#include "model/parameters/parameter_source.h"
#include "model/tape/tape.h"
#include "train/sharding/shard_layout.h"

namespace shardlm {

// Where a micro-batch stands among those of its update.
struct Accumulation {
  bool is_first = true;
  bool is_last = true;
};

class ShardedParameters {
 public:
  ShardedParameters(Device& device, Queue& queue, CommStream& stream,
                    std::span<const Unit<FlatShape>> shapes, const ShardSettings& settings);
  ShardedParameters(const ShardedParameters&) = delete;
  ShardedParameters& operator=(const ShardedParameters&) = delete;
  ~ShardedParameters();

  const ShardLayout& layout() const { return layout_; }

  // Each rank reads only what it keeps. Calls no collective, so publish_all() must follow.
  void load(const ParameterSource& trained, const ParameterSource& frozen,
            const OnProgress& on_progress = {});
  void publish_all();
  // Fills in FlatBuffer::start.
  void load_start(const ParameterSource& trained);
  // After a unit's master weights have changed, and its resident weights have followed them.
  void publish(int64_t unit);

  // Starts to bring a unit's weights together, in the memory of an earlier one if need be.
  void prefetch(int64_t unit);
  // Returns when later kernels may read the unit's weights.
  void acquire(int64_t unit);

  // Between these two, the tape writes this micro-batch's gradients for the unit.
  Gradients open_gradients(int64_t unit, Accumulation accumulation);
  void close_gradients(int64_t unit, Accumulation accumulation);

  // Once the last micro-batch is closed, makes the kept gradients final. Returns the sum of the
  // squares of this rank's shares.
  ExactSum finish_gradients();

 private:
  // A reduction whose result has yet to be moved out of its slot.
  struct Reduction {
    int64_t unit = 0;
    CommStream::Ticket ticket = 0;
    bool accumulate = false;
  };

  void gather(int64_t unit, const FlatBuffer& buffer);
  CommStream::Ticket reduce(const FlatBuffer& buffer);
  void copy_from_master(const FlatBuffer& buffer);
  void collect(std::optional<Reduction>& reduction);

  Queue& queue_;
  CommStream& stream_;
  bool overlaps_;
  Buffer memory_;
  Buffer squares_memory_;
  ShardLayout layout_;
  // For each unit, the last job that writes its weights.
  std::vector<CommStream::Ticket> gathers_;
  // For each slot.
  std::vector<std::optional<int64_t>> gathered_units_;
  std::vector<std::optional<Reduction>> reductions_;
  // Without overlap, reductions wait for the end if they can. The ranks then wait for the slowest
  // of them once, and not after every block.
  std::vector<const FlatBuffer*> postponed_;
};

}  // namespace shardlm
