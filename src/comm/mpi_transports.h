// The two ways in which the ranks of an MpiGroup can exchange bytes.
#pragma once

#include <memory>
#include <utility>

#include "base/error.h"
#include "comm/communicator.h"
#include "comm/mpi_group.h"

namespace shardlm {

class MpiTransport : public Communicator {
 public:
  explicit MpiTransport(std::unique_ptr<MpiGroup> group) : group_(std::move(group)) {}

  int rank() const final { return group_->rank(); }
  int size() const final { return group_->size(); }
  int host_of(int rank) const final { return group_->host_of(rank); }
  void set_wait_policy(const WaitPolicy& policy) final { group_->set_policy(policy); }

 protected:
  MpiGroup& group() const { return *group_; }

  void check_cut(const Tensor& tensor, const Split& columns) const {
    invariant(columns.parts() == size() && columns.total() == tensor.columns,
              "a gathered tensor's columns are dealt to the ranks");
  }

 private:
  std::unique_ptr<MpiGroup> group_;
};

// Collective. Through memory that all ranks share.
std::unique_ptr<Communicator> window_transport(std::unique_ptr<MpiGroup> group);

// Through MPI's non-blocking collectives.
std::unique_ptr<Communicator> message_transport(std::unique_ptr<MpiGroup> group);

}  // namespace shardlm
