// --min-ranks: one job follows another, on the ranks that remain or have come back.
#include <fmt/format.h>
#include <algorithm>
#include <future>
#include <list>
#include <utility>

#include "base/wakeup.h"
#include "launch/hosts/ssh.h"
#include "launch/launch.h"
#include "launch/recovery/leader_link.h"
#include "launch/recovery/rank_link.h"
#include "launch/recovery/recovery_log.h"
#include "launch/recovery/roster.h"
#include "launch/supervised/supervisor.h"
#include "runtime/console.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

// Losing ranks comes to an end by itself. Starting the same ones again would not.
constexpr int most_fruitless_restarts = 5;

// Ends a job that the leader has no more use for.
struct LeaderHasEnded {};

// Without its advice, which is for a job that cannot go on.
std::string_view first_sentence(std::string_view text) {
  return text.substr(0, text.find(". "));
}

class Recovery {
 public:
  Recovery(const JobRequest& request, int min_ranks)
      : request_(request),
        min_ranks_(min_ranks),
        hosts_(find_job_hosts(request)),
        roster_(hosts_.shares.empty() ? std::vector{HostShare{"", request.ranks}} : hosts_.shares,
                request.settings.host_timeout()),
        history_{.full_ranks = request.ranks} {}

  std::string run(const Leader& lead) {
    std::string result;
    try {
      // Before the leader's threads, which are to leave the signals to this one.
      const SignalQueue signals;
      if (lead) start_leader(lead);
      std::optional<std::string> last;
      while (!last) {
        last = run_job(signals);
      }
      result = *last;
    } catch (const LeaderHasEnded&) {  // NOLINT(bugprone-empty-catch): its own outcome follows.
    } catch (...) {
      link_.fail(std::current_exception());
      throw;
    }
    if (leader_.valid()) leader_.get();
    return result;
  }

 private:
  // What is known of the present job.
  struct Job {
    // The places that have not loaded since they came back.
    std::vector<int> newcomers;
    bool is_ready = false;
    bool has_work_left = false;
    bool was_asked_to_regroup = false;
  };

  Roster::Time now() const {
    return std::chrono::floor<Roster::Time>(std::chrono::steady_clock::now() - start_);
  }

  void start_leader(const Leader& lead) {
    leader_ = std::async(std::launch::async, [this, &lead] {
      const std::shared_ptr<void> on_exit(nullptr, [this](void*) {
        has_leader_ended_ = true;
        wakeup_.wake();
      });
      lead(link_);
    });
  }

  // Returns rank 0's result, unless another job is to follow.
  std::optional<std::string> run_job(const SignalQueue& signals) {
    history_.places = roster_.working();
    JobRequest request = request_;
    request.ranks = static_cast<int>(history_.places.size());
    Supervisor supervisor(request, {roster_.working_hosts(), hosts_.own_address}, signals,
                          sequel());
    try {
      std::string result = supervisor.run();
      end_job(supervisor);
      if (leader_.valid() ? link_.is_dismissed() : !job_.has_work_left || is_stopping()) {
        return result;
      }
      has_started_ = true;
      plan_job(leader_.valid() || job_.was_asked_to_regroup ? "" : "a rank was asked to stop");
    } catch (const Failure& failure) {
      if (failure.exit_code() != exit_failure && failure.exit_code() != exit_bad_input) throw;
      const std::optional<std::vector<Loss>> losses = supervisor.find_losses();
      has_started_ = has_started_ || supervisor.have_all_started();
      end_job(supervisor);
      if (link_.is_dismissed() && (losses || !job_.is_ready)) return "";
      if (is_stopping()) throw losses ? unless_signalled(failure) : failure;
      // Ranks that never found each other are badly set up.
      if (!has_started_) throw;
      recover(failure, losses);
    }
    return std::nullopt;
  }

  // A leader finishes its open requests first, on a new job if need be.
  bool is_stopping() const { return !leader_.valid() && is_termination_requested(); }

  Supervisor::Sequel sequel() {
    return {.history = history_message(history_),
            .leader = leader_.valid() ? std::optional(link_.begin_job()) : std::nullopt,
            .on_report = std::bind_front(&Recovery::take_report, this),
            .on_idle = std::bind_front(&Recovery::look_around, this),
            .wakeup = wakeup_.descriptor()};
  }

  void end_job(Supervisor& supervisor) {
    link_.end_job();
    std::erase_if(old_launchers_, [](const std::future<void>& launcher) {
      return launcher.wait_for(0s) == std::future_status::ready;
    });
    old_launchers_.push_back(std::async(
        std::launch::async, [launcher = supervisor.disband()]() mutable { launcher.reset(); }));
  }

  void take_report(const Message& report) {
    if (report.kind == Kind::remember) {
      const std::vector<std::string> fields = split_fields(report.text);
      history_.remembered[fields.at(0)] = fields.at(1);
    } else if (report.kind == Kind::progress) {
      fruitless_restarts_ = 0;
    } else if (report.kind == Kind::unfinished) {
      job_.has_work_left = true;
    } else if (report.kind == Kind::ready) {
      job_.is_ready = history_.was_ready = true;
      log_.note_ready(now());
    }
  }

  void look_around(Supervisor& supervisor) {
    wakeup_.wait(0ms);
    if (has_leader_ended_) throw LeaderHasEnded();
    probe_hosts();
    const bool is_wanted = job_.is_ready && roster_.has_any_back();
    if (leader_.valid()) {
      link_.want_regroup(is_wanted);
    } else if (std::exchange(job_.was_asked_to_regroup, is_wanted) != is_wanted) {
      supervisor.want_regroup(is_wanted);
    }
  }

  void probe_hosts() {
    for (const std::string& host : roster_.due(now())) {
      std::optional<bool> is_reachable = true;
      if (host != roster_.places().front().host) {
        is_reachable = probes_.try_emplace(host, request_.settings, host).first->second.answer();
      }
      if (!is_reachable) continue;
      probes_.erase(host);
      roster_.answer(host, *is_reachable, now());
      log_.publish();
    }
    roster_.doubt_old_answers(now());
  }

  // Throws unless another job may do better.
  void recover(const Failure& failure, std::optional<std::vector<Loss>> losses) {
    // What a returning host lacks must not end what ran without it.
    if (!job_.is_ready && !job_.newcomers.empty() && (!losses || losses->empty())) {
      losses.emplace();
      for (const int place : job_.newcomers) {
        const auto rank = std::ranges::find(history_.places, place) - history_.places.begin();
        losses->push_back({.rank = static_cast<int>(rank)});
      }
    } else if (!losses) {
      throw explained(failure);
    } else {
      last_loss_ = first_sentence(failure.what());
    }
    if (link_.take_progress()) fruitless_restarts_ = 0;
    // A job on the first host alone does not name it.
    for (Loss& loss : *losses) {
      if (loss.host.empty()) loss.host = roster_.places().front().host;
    }
    const std::vector<int> lost = roster_.lose(*losses, now());
    if (lost.empty() && ++fruitless_restarts_ > most_fruitless_restarts) {
      throw Failure(exit_failure, fmt::format("{}. {} new jobs in a row got no further",
                                              failure.what(), most_fruitless_restarts));
    }
    if (const int usable = roster_.count_usable(); usable < min_ranks_) {
      throw Failure(exit_failure, fmt::format("{}. That leaves {}, and --min-ranks is {}",
                                              failure.what(), counted(usable, "rank"), min_ranks_));
    }
    plan_job(first_sentence(failure.what()));
    log_.note_lost(lost);
  }

  // An error while fewer ranks load is more likely the loss's doing than the user's.
  Failure explained(const Failure& failure) const {
    const auto ranks = static_cast<int>(history_.places.size());
    if (job_.is_ready || ranks == request_.ranks) return failure;
    const std::string remain =
        counted(ranks, "rank") + (ranks == 1 ? " that remains" : " that remain");
    const bool lacks_memory =
        std::string_view(failure.what()).find("not enough memory") != std::string::npos;
    return {exit_failure,
            fmt::format("{}. The {} the {}: {}", last_loss_,
                        lacks_memory ? "model no longer fits" : "work cannot go on with", remain,
                        failure.what())};
  }

  // Any new job takes back the ranks that are waiting for one.
  void plan_job(std::string_view fault) {
    const std::vector<int> returned = roster_.take_back(now());
    std::vector<int> newcomers = returned;
    std::ranges::copy_if(job_.newcomers, std::back_inserter(newcomers), [&](int place) {
      return !job_.is_ready && roster_.places()[place].state == Roster::State::working;
    });
    job_ = {.newcomers = newcomers};
    history_.has_files = history_.was_ready && newcomers.empty();
    history_.is_regroup = fault.empty() && !returned.empty();
    log_.note_new_job(fault, returned, now());
  }

  const JobRequest& request_;
  const int min_ranks_;
  const JobHosts hosts_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Roster roster_;
  JobHistory history_;
  Job job_;
  bool has_started_ = false;
  int fruitless_restarts_ = 0;
  std::string last_loss_;
  std::map<std::string, HostProbe> probes_;
  std::list<std::future<void>> old_launchers_;

  LeaderLink link_;
  RecoveryLog log_{roster_, min_ranks_, link_};
  Wakeup wakeup_;
  std::atomic<bool> has_leader_ended_ = false;
  // Last, as its destructor waits for the thread.
  std::future<void> leader_;
};

}  // namespace

std::string supervise_with_recovery(const JobRequest& request, int min_ranks, const Leader& lead) {
  return Recovery(request, min_ranks).run(lead);
}

}  // namespace shardlm
