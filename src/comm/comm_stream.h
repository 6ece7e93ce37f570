// Runs a rank's collectives in the order given, either at once or beside its compute.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "comm/tensor_link.h"

namespace shardlm {

class CommStream {
 public:
  using Job = std::function<void(TensorLink&)>;
  // Numbers the jobs from 1, so waiting for 0 returns at once.
  using Ticket = int64_t;

  virtual ~CommStream() = default;

  // The job sees the results of the kernels queued so far. Until it has been waited for, later
  // kernels must leave its tensors alone.
  virtual Ticket submit(Job job) = 0;
  // Throws the error of any job so far.
  virtual void wait(Ticket ticket) = 0;
  // Waits for all jobs. Only then may the communicator be used directly.
  virtual void drain() = 0;

  // For how long the jobs have held up compute. Drain the stream and sync the queue first.
  virtual double seconds_lost() const = 0;
};

// Collective. With `overlap`, jobs run on a thread and a queue of their own.
std::unique_ptr<CommStream> open_comm_stream(Communicator& communicator, Device& device,
                                             Queue& queue, bool overlap);

}  // namespace shardlm
