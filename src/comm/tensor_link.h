// The collectives of a step, over a device's memory and in order with a queue's kernels.
#pragma once

#include <memory>

#include "comm/communicator.h"
#include "device/device.h"

namespace shardlm {

class TensorLink {
 public:
  virtual ~TensorLink() = default;

  // As in Communicator.
  virtual void all_gather_columns(const Tensor& tensor, const Split& columns) = 0;
  virtual void merge(const Tensor& tensor) = 0;
  virtual void reduce_scatter(const Tensor& vector, const Split& columns) = 0;

  // Whether these calls may stand inside Queue::replay.
  virtual bool is_replayable() const = 0;

  // The time spent in these calls so far, waiting for other ranks included. Sync the queue first.
  virtual double seconds_spent() const = 0;
};

// Collective. Picks the way that suits the device: directly, through NCCL, or by way of the host.
std::unique_ptr<TensorLink> link_ranks(Communicator& communicator, Device& device, Queue& queue);

}  // namespace shardlm
