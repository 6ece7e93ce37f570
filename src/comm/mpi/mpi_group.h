// What the collectives stand on: a private MPI communicator, its hosts, and patient waits.
#pragma once

#include <mpi.h>

#include <exception>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"

namespace shardlm {

// Throws MPI's description of a status other than success.
void check_mpi(int status);

// Whether a wait has the policy's deadline.
enum class Patience { limited, endless };

class MpiGroup {
 public:
  // Collective. Ranks that give different `island`s count as being on different hosts.
  MpiGroup(MPI_Comm ranks, const WaitPolicy& policy, int island = 0);
  // Collective. Those of the parent's ranks that name the same `group`. It shares the parent's
  // policy, and a timeout in one leaves both out of step.
  MpiGroup(MpiGroup& parent, int group);
  MpiGroup(const MpiGroup&) = delete;
  MpiGroup& operator=(const MpiGroup&) = delete;
  ~MpiGroup();

  MPI_Comm handle() const { return handle_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return hosts_.at(rank); }
  const std::vector<int>& hosts() const { return hosts_; }

  const WaitPolicy& policy() const { return shared_->policy; }
  void set_policy(const WaitPolicy& policy) { shared_->policy = policy; }

  // A rank blocked in MPI burns a core and never gives up, so these poll, and sleep in between.
  void wait(MPI_Request& request, Patience patience = Patience::limited,
            std::optional<int> peer = std::nullopt);
  void barrier();

  [[noreturn]] void time_out(std::optional<int> peer);
  bool has_timed_out() const { return shared_->has_timed_out; }

  // Whether the other ranks can be expected at a collective clean-up.
  bool is_in_step() const {
    return !has_timed_out() && std::uncaught_exceptions() == exceptions_at_start_;
  }

 private:
  struct Shared {
    WaitPolicy policy;
    bool has_timed_out = false;
  };

  std::shared_ptr<Shared> shared_;
  MPI_Comm handle_ = MPI_COMM_NULL;
  int rank_ = 0;
  std::vector<int> hosts_;
  // Each rank's number in the whole job, by which the user knows it.
  std::vector<int> job_ranks_;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace shardlm
