#include "comm/mpi_group.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <numeric>
#include <stdexcept>
#include <thread>
#include <utility>

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// A rank with a core of its own stays awake through the gaps in a step over a slow link.
constexpr Clock::duration spin_time = 20ms;
constexpr Clock::duration yield_time = 1ms;
constexpr Clock::duration longest_sleep = 10ms;
// A longer gap between two polls means that this process was suspended.
constexpr Clock::duration longest_counted_gap = 1s;
// Sleeping for this fraction of the time waited so far bounds the delay that sleep adds.
constexpr int sleep_divisor = 16;
// A poll that moved bytes takes much longer than the quickest. Over TCP a long message moves only
// during polls, so it takes some idle ones in a row to sleep.
constexpr int busy_poll_factor = 4;
constexpr int idle_polls_before_sleep = 8;

bool poll_until_done(MPI_Request& request, WaitStyle style, Clock::duration timeout) {
  Clock::duration waited{};
  Clock::duration quickest_poll = longest_counted_gap;
  int idle_polls = 0;
  Clock::time_point start = Clock::now();
  while (true) {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    if (done != 0) return true;
    if (waited >= timeout) return false;

    const Clock::duration poll = Clock::now() - start;
    quickest_poll = std::min(quickest_poll, poll);
    idle_polls = poll > (busy_poll_factor * quickest_poll) + 1us ? 0 : idle_polls + 1;
    if (waited < (style == WaitStyle::spin ? spin_time : yield_time)) {
      if (style == WaitStyle::yield) std::this_thread::yield();
    } else if (idle_polls >= idle_polls_before_sleep) {
      std::this_thread::sleep_for(std::min(waited / sleep_divisor, longest_sleep));
      idle_polls = 0;
    }
    const Clock::time_point now = Clock::now();
    waited += std::min(now - std::exchange(start, now), longest_counted_gap);
  }
}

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
  throw std::runtime_error(fmt::format("MPI failed: {}", text.data()));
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
  const Clock::duration timeout =
      patience == Patience::endless ? Clock::duration::max() : policy().timeout;
  if (!poll_until_done(request, policy().style, timeout)) time_out(peer);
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
