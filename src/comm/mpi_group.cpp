#include "comm/mpi_group.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>
#include <thread>

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr Clock::duration awake_time = 1ms;
constexpr Clock::duration longest_sleep = 10ms;
// A longer gap between two polls means that this process was suspended.
constexpr Clock::duration longest_counted_gap = 1s;
// Sleeping for this fraction of the time waited so far bounds the delay that sleep adds.
constexpr int sleep_divisor = 16;

bool poll_until_done(MPI_Request& request, WaitStyle style, Clock::duration timeout) {
  Clock::duration waited{};
  Clock::time_point last_poll = Clock::now();
  while (true) {
    int done = 0;
    check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
    if (done != 0) return true;
    if (waited >= timeout) return false;

    if (waited >= awake_time) {
      std::this_thread::sleep_for(std::min(waited / sleep_divisor, longest_sleep));
    } else if (style == WaitStyle::yield) {
      std::this_thread::yield();
    }
    const Clock::time_point now = Clock::now();
    waited += std::min(now - last_poll, longest_counted_gap);
    last_poll = now;
  }
}

// The lowest rank on the caller's host.
int first_neighbour(MPI_Comm ranks, int rank) {
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, rank, MPI_INFO_NULL, &host));
  check_mpi(MPI_Bcast(&rank, 1, MPI_INT, 0, host));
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

MpiGroup::MpiGroup(MPI_Comm ranks, const WaitPolicy& policy) : policy_(policy) {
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
  const int host = first_neighbour(handle_, rank_);
  check_mpi(MPI_Allgather(&host, 1, MPI_INT, hosts_.data(), 1, MPI_INT, handle_));
}

MpiGroup::~MpiGroup() {
  if (is_in_step()) MPI_Comm_free(&handle_);
}

bool MpiGroup::is_on_one_host() const {
  return std::ranges::max(hosts_) == 0;
}

void MpiGroup::wait(MPI_Request& request) {
  if (!poll_until_done(request, policy_.style, policy_.timeout)) time_out("the other ranks");
}

void MpiGroup::wait_without_deadline(MPI_Request& request) const {
  poll_until_done(request, policy_.style, Clock::duration::max());
}

void MpiGroup::barrier() {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ibarrier(handle_, &request));
  wait(request);
}

void MpiGroup::time_out(std::string_view awaited) {
  has_timed_out_ = true;
  throw RankTimeout(fmt::format("no answer from {} in {} s", awaited,
                                std::chrono::duration<double>(policy_.timeout).count()));
}

}  // namespace shardlm
