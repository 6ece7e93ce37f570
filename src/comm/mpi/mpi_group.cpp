#include "comm/mpi/mpi_group.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "comm/polling.h"

namespace shardlm {
namespace {

// The lowest rank on the caller's host and island.
int first_neighbour(MPI_Comm ranks, int rank, int island) {
  MPI_Comm host = MPI_COMM_NULL;
  MPI_Comm neighbours = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host));
  check_mpi(MPI_Comm_split(host, island, rank, &neighbours));
  check_mpi(MPI_Bcast(&rank, 1, MPI_INT, 0, neighbours));
  check_mpi(MPI_Comm_free(&neighbours));
  check_mpi(MPI_Comm_free(&host));
  return rank;
}

}  // namespace

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw LinkError(fmt::format("MPI failed: {}", text.data()));
}

MpiGroup::MpiGroup(MPI_Comm ranks, const WaitPolicy& policy, int island)
    : shared_(std::make_shared<Shared>(policy)) {
  // Some of what follows has no non-blocking form, so first see that everyone is here.
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(ranks, &request));
  wait(request);

  check_mpi(MPI_Comm_dup(ranks, &handle_));
  check_mpi(MPI_Comm_set_errhandler(handle_, MPI_ERRORS_RETURN));
  int count = 0;
  check_mpi(MPI_Comm_size(handle_, &count));
  check_mpi(MPI_Comm_rank(handle_, &rank_));
  hosts_.resize(count);
  const int host = first_neighbour(handle_, rank_, island);
  check_mpi(MPI_Allgather(&host, 1, MPI_INT, hosts_.data(), 1, MPI_INT, handle_));
  job_ranks_.resize(count);
  std::iota(job_ranks_.begin(), job_ranks_.end(), 0);
}

MpiGroup::MpiGroup(MpiGroup& parent, int group) : shared_(parent.shared_) {
  parent.barrier();
  std::vector<int> groups(parent.size());
  check_mpi(MPI_Allgather(&group, 1, MPI_INT, groups.data(), 1, MPI_INT, parent.handle_));
  check_mpi(MPI_Comm_split(parent.handle_, group, parent.rank_, &handle_));
  check_mpi(MPI_Comm_rank(handle_, &rank_));
  std::map<int, int> first_on_host;
  for (int rank = 0; rank < parent.size(); ++rank) {
    if (groups[rank] != group) continue;
    hosts_.push_back(first_on_host.try_emplace(parent.host_of(rank), size()).first->second);
    job_ranks_.push_back(parent.job_ranks_[rank]);
  }
}

MpiGroup::~MpiGroup() {
  if (is_in_step()) MPI_Comm_free(&handle_);
}

void MpiGroup::wait(MPI_Request& request, Patience patience, std::optional<int> peer) {
  using Duration = std::chrono::steady_clock::duration;
  const Duration timeout = patience == Patience::endless ? Duration::max() : policy().timeout;
  const auto is_done = [&request] {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    return done != 0;
  };
  if (!poll_until(is_done, policy().style, timeout)) time_out(peer);
}

void MpiGroup::barrier() {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(handle_, &request));
  wait(request);
}

void MpiGroup::time_out(std::optional<int> peer) {
  shared_->has_timed_out = true;
  throw RankTimeout(
      fmt::format("no answer from {} in {} s",
                  peer ? fmt::format("rank {}", job_ranks_.at(*peer)) : "the other ranks",
                  std::chrono::duration<double>(policy().timeout).count()));
}

}  // namespace shardlm
