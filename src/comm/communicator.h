// The ranks of a job, and collectives over host memory. Every rank makes the same calls in the
// same order, from one thread at a time. Counts may be uneven or zero.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>

#include "base/split.h"
#include "base/waitable_counter.h"
#include "device/tensor.h"

namespace shardlm {

// This rank has lost touch with another. The communicator is then of no more use.
class LinkError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// That one did not arrive in time.
class RankTimeout : public LinkError {
 public:
  using LinkError::LinkError;
};

struct WaitPolicy {
  WaitStyle style = WaitStyle::yield;
  // A longer wait throws RankTimeout. Time in which this process was suspended does not count.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

// What a rank has asked of a communicator so far.
struct Traffic {
  // Collectives, sends and receives.
  int64_t calls = 0;
  // What the calls brought it from other ranks, whichever way the transport took.
  int64_t received_bytes = 0;
  // Waiting for other ranks included.
  double seconds = 0;

  Traffic operator+(const Traffic& other) const {
    return {calls + other.calls, received_bytes + other.received_bytes, seconds + other.seconds};
  }
  Traffic operator-(const Traffic& other) const {
    return {calls - other.calls, received_bytes - other.received_bytes, seconds - other.seconds};
  }
};

class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // The lowest rank on the same host as `rank`.
  virtual int host_of(int rank) const = 0;

  // For this rank's waits from now on.
  virtual void set_wait_policy(const WaitPolicy& policy) = 0;
  // Not collective. Waits, under that policy, for work that other ranks take part in.
  virtual void wait_until(const std::function<bool()>& is_done) = 0;

  virtual void barrier() = 0;
  virtual void broadcast(std::span<std::byte> bytes, int root) = 0;

  // A broadcast whose root may take any time to arrive, as when it waits for a person. The others
  // sleep meanwhile, with no deadline.
  virtual void broadcast_when_ready(std::span<std::byte> bytes, int root) = 0;

  // Each rank has filled in its share of the columns, in every row. Afterwards all have them all.
  virtual void all_gather_columns(const Tensor& tensor, const Split& columns) = 0;

  // Each element is all zero bits on every rank but at most one. Afterwards all have that one's.
  virtual void merge(const Tensor& tensor) = 0;

  // Afterwards each rank's share of the f32 or f64 vector holds the sum over all ranks, added in
  // the same order each time. The other shares keep their values.
  virtual void reduce_scatter(const Tensor& vector, const Split& columns) = 0;

  // Each rank has filled in its share of the columns. Afterwards rank 0 has them all.
  virtual void gather_columns(const Tensor& tensor, const Split& columns) = 0;

  // Between two ranks, which must agree on the size. A send may wait for its receive.
  virtual void send(std::span<const std::byte> bytes, int target) = 0;
  virtual void receive(std::span<std::byte> bytes, int source) = 0;
  // With no deadline, as in broadcast_when_ready().
  virtual void send_when_ready(std::span<const std::byte> bytes, int target) = 0;
  virtual void receive_when_ready(std::span<std::byte> bytes, int source) = 0;

  // The ranks that name the same group, in their order here, with this one's wait policy.
  virtual std::unique_ptr<Communicator> subgroup(int group) = 0;

  virtual Traffic traffic() const = 0;
};

// One rank, and no MPI.
std::unique_ptr<Communicator> single_communicator();

}  // namespace shardlm
