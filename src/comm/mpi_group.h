// What both MPI transports stand on: a private communicator, its hosts, and patient waits.
#pragma once

#include <mpi.h>

#include <exception>
#include <string_view>
#include <vector>

#include "comm/communicator.h"

namespace shardlm {

// Throws MPI's description of a status other than success.
void check_mpi(int status);

class MpiGroup {
 public:
  // Collective.
  MpiGroup(MPI_Comm ranks, const WaitPolicy& policy);
  MpiGroup(const MpiGroup&) = delete;
  MpiGroup& operator=(const MpiGroup&) = delete;
  ~MpiGroup();

  MPI_Comm handle() const { return handle_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return hosts_.at(rank); }
  bool is_on_one_host() const;

  const WaitPolicy& policy() const { return policy_; }
  void set_policy(const WaitPolicy& policy) { policy_ = policy; }

  // A rank blocked in MPI burns a core and never gives up, so these poll, and sleep in between.
  void wait(MPI_Request& request);
  void wait_without_deadline(MPI_Request& request) const;
  void barrier();

  [[noreturn]] void time_out(std::string_view awaited);
  bool has_timed_out() const { return has_timed_out_; }

  // Whether the other ranks can be expected at a collective clean-up.
  bool is_in_step() const {
    return !has_timed_out_ && std::uncaught_exceptions() == exceptions_at_start_;
  }

 private:
  WaitPolicy policy_;
  MPI_Comm handle_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::vector<int> hosts_;
  bool has_timed_out_ = false;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace shardlm
