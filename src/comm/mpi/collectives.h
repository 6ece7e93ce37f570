// The ways in which the ranks of an MpiGroup can run a Communicator's collectives.
#pragma once

#include <memory>
#include <span>

#include "comm/mpi/mpi_group.h"

namespace shardlm {

// Each call is Communicator's, with columns that are dealt to the group's ranks.
class Collectives {
 public:
  explicit Collectives(MpiGroup& group) : group_(group) {}
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  virtual void barrier() = 0;
  virtual void broadcast(std::span<std::byte> bytes, int root, Patience patience) = 0;
  virtual void all_gather_columns(const Tensor& tensor, const Split& columns) = 0;
  virtual void gather_columns(const Tensor& tensor, const Split& columns) = 0;
  virtual void merge(const Tensor& tensor) = 0;
  virtual void reduce_scatter(const Tensor& vector, const Split& columns) = 0;

 protected:
  MpiGroup& group() const { return group_; }
  int rank() const { return group_.rank(); }
  int size() const { return group_.size(); }

 private:
  MpiGroup& group_;
};

// All three are collective, and the group must outlive the result.

// Through memory that all ranks share.
std::unique_ptr<Collectives> window_collectives(MpiGroup& group);

// Through MPI's non-blocking collectives.
std::unique_ptr<Collectives> message_collectives(MpiGroup& group);

// Through a window on each host, and messages between the hosts' first ranks. Each host's ranks
// must be consecutive.
std::unique_ptr<Collectives> two_level_collectives(MpiGroup& group);

}  // namespace shardlm
