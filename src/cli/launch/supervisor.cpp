#include "cli/launch/supervisor.h"

#include <sys/epoll.h>

#include <fmt/format.h>
#include <algorithm>
#include <cerrno>
#include <csignal>
#include <map>
#include <optional>
#include <utility>

#include "cli/failure.h"
#include "cli/launch/job_process.h"
#include "cli/launch/lifeline.h"
#include "cli/launch/mpi_runtime.h"
#include "cli/launch/signals.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

struct RankProcess {
  Lifeline lifeline;
  pid_t process = 0;
  // Known once MPI has started.
  std::optional<int> rank;
  bool has_finished = false;
};

class Supervisor {
 public:
  explicit Supervisor(const JobRequest& request)
      : request_(request), job_(request.ranks, listener_->address(), request.arguments.front()) {}

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  ~Supervisor() {
    // A rank that has yet to connect ends when it finds nobody here.
    listener_.reset();
    signal_ranks(SIGSTOP);
    for (const auto& [descriptor, rank] : ranks_) {
      if (!rank.rank && rank.lifeline.is_intact()) unlink_mpi_memory(rank.process);
    }
    signal_ranks(SIGKILL);
  }

  std::string run() {
    watch(signals_.descriptor());
    watch(listener_->descriptor());
    while (finished_ < request_.ranks) {
      const int ready = next_ready();
      if (ready == signals_.descriptor()) {
        on_signal(signals_.take());
      } else if (ready == listener_->descriptor()) {
        on_connection();
      } else {
        on_report(ranks_.at(ready));
      }
    }
    // The ranks may have had a SIGTERM before our own arrives.
    if (request_.passes_on_sigterm) defer_termination();
    // The work is done, so it is no failure if MPI is slow to shut down.
    job_.wait_for_end(5s);
    return contents_of(result_);
  }

 private:
  void watch(int descriptor) const {
    epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
    check_system(epoll_ctl(events_.number(), EPOLL_CTL_ADD, descriptor, &event), "watch a rank");
  }

  int start_timeout_ms() const {
    return static_cast<int>(
        std::clamp<std::chrono::milliseconds>(request_.timeout, 1min, 24h).count());
  }

  // When one rank dies, mpiexec kills the rest. Unlike poll(), epoll tells which was first.
  int next_ready() {
    while (true) {
      // A rank's last report is in before mpiexec ends, and explains more.
      const bool has_job_ended = job_.has_ended();
      const bool is_starting = started_ < request_.ranks;
      int timeout_ms = is_starting ? start_timeout_ms() : -1;
      if (has_job_ended) timeout_ms = 0;

      epoll_event event{};
      const int count = epoll_wait(events_.number(), &event, 1, timeout_ms);
      if (count < 0 && errno == EINTR) continue;
      if (check_system(count, "wait for the ranks") == 1) return event.data.fd;
      if (!has_job_ended) fail_with_output("the ranks did not start in time");
      fail_with_output(is_starting ? "the ranks could not start" : "mpiexec was killed");
    }
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) return;
    if (signal == SIGWINCH) {
      signal_ranks(SIGWINCH);
    } else if (signal == SIGTSTP) {
      signal_ranks(SIGSTOP);
      suspend_self();
      signal_ranks(SIGCONT);
    } else if (signal == SIGTERM && request_.passes_on_sigterm && started_ == request_.ranks) {
      has_passed_on_sigterm_ = true;
      signal_ranks(SIGTERM);
    } else {
      // Its handler runs once the ranks are gone and signals are no longer queued.
      raise(signal);
      throw Failure(exit_code_of_signal(signal), "");
    }
  }

  void on_connection() {
    std::optional<Lifeline> lifeline = listener_->accept_rank();
    if (!lifeline) return;
    const int descriptor = lifeline->descriptor();
    const pid_t process = lifeline->peer_process();
    watch(descriptor);
    lifeline->send_assignment(request_.ranks, orders_, result_);
    ranks_.emplace(descriptor, RankProcess{std::move(*lifeline), process});
  }

  void on_report(RankProcess& rank) {
    const std::optional<Report> report = rank.lifeline.receive_report();
    if (!report) {
      on_end(rank);
    } else if (report->kind == Report::Kind::started) {
      rank.rank = report->number;
      ++started_;
    } else if (report->kind == Report::Kind::finished) {
      rank.has_finished = true;
      ++finished_;
    } else {
      throw Failure(report->number, report->message);
    }
  }

  void on_end(const RankProcess& ended) {
    const RankProcess rank = std::move(ranks_.extract(ended.lifeline.descriptor()).mapped());
    if (rank.has_finished) return;
    // It had nothing to save yet.
    if (has_passed_on_sigterm_) throw Failure(exit_code_of_signal(SIGTERM), "");
    if (!rank.rank) {
      // What the rank printed reaches us by way of mpiexec.
      job_.wait_for_end(1s);
      fail_with_output("a rank ended while MPI was starting");
    }
    throw Failure(exit_failure,
                  fmt::format("rank {} (process {}) was killed or crashed. The kernel's log says "
                              "so if memory ran out",
                              *rank.rank, rank.process));
  }

  [[noreturn]] void fail_with_output(const std::string& what) const {
    const std::string output = job_.output_summary();
    throw Failure(exit_failure, output.empty() ? what : fmt::format("{}: {}", what, output));
  }

  // A rank whose lifeline has closed is gone, and its number may be another process's by now.
  void signal_ranks(int signal) const {
    for (const auto& [descriptor, rank] : ranks_) {
      if (rank.process > 0 && rank.lifeline.is_intact()) kill(rank.process, signal);
    }
  }

  const JobRequest& request_;
  SignalQueue signals_;
  Descriptor events_{check_system(epoll_create1(EPOLL_CLOEXEC), "watch the ranks")};
  Descriptor orders_ = pack_orders(request_.arguments, request_.note);
  Descriptor result_ = memory_file();
  std::optional<LifelineListener> listener_{std::in_place};
  JobProcess job_;
  // By their lifelines' descriptors.
  std::map<int, RankProcess> ranks_;
  int started_ = 0;
  int finished_ = 0;
  bool has_passed_on_sigterm_ = false;
};

}  // namespace

std::string supervise_job(const JobRequest& request) {
  return Supervisor(request).run();
}

}  // namespace shardlm
