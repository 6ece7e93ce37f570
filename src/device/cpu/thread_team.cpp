#include "device/cpu/thread_team.h"

#include <pthread.h>
#include <sched.h>

#include <system_error>

#include "base/error.h"

namespace shardlm {
namespace {

void bind_to_core(pthread_t thread, int core) {
  std::vector<cpu_set_t> cores((core / CPU_SETSIZE) + 1);
  const size_t bytes = cores.size() * sizeof(cpu_set_t);
  CPU_SET_S(core, bytes, cores.data());
  if (const int error = pthread_setaffinity_np(thread, bytes, cores.data()); error != 0) {
    throw std::system_error(error, std::generic_category(),
                            fmt::format("cannot bind a thread to core {}", core));
  }
}

}  // namespace

ThreadTeam::ThreadTeam(const CpuSettings& settings)
    : shares_(settings.threads), wait_style_(settings.wait_style) {
  invariant(settings.threads >= 1 &&
                (settings.cores.empty() || std::ssize(settings.cores) == settings.threads),
            "a team has threads, and a core for each or for none");
  try {
    for (int member = 1; member < settings.threads; ++member) {
      workers_.emplace_back([this, member] { serve(member); });
    }
    for (size_t member = 0; member < settings.cores.size(); ++member) {
      bind_to_core(member == 0 ? pthread_self() : workers_[member - 1].native_handle(),
                   settings.cores[member]);
    }
  } catch (...) {
    dismiss();
    throw;
  }
}

ThreadTeam::~ThreadTeam() {
  dismiss();
}

void ThreadTeam::dismiss() {
  is_dismissed_.store(true);
  jobs_started_.advance();
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadTeam::run(const Job& job) {
  if (job.count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < job.count; ++index) {
      job.call(job.task, index, 0);
    }
    return;
  }
  // A job waits for its tasks, not for the workers, so one that gets no core holds nothing up.
  const auto all_finished = static_cast<uint32_t>(tasks_finished_.value() + job.count);
  job_ = job;
  for (int64_t member = 0; member < size(); ++member) {
    shares_[member].unclaimed.store(first_task(member + 1) - first_task(member),
                                    std::memory_order_release);
  }
  jobs_started_.advance();
  take_tasks(0);
  tasks_finished_.wait(all_finished, wait_style_);
}

// A claimed task keeps its job from ending, so job_ is read only after a claim.
void ThreadTeam::take_tasks(int member) {
  uint32_t finished = 0;
  // Looking at a share takes its line from its owner, so only the first member looks at them all.
  const int64_t members = std::ssize(shares_);
  const int64_t reach = member == 0 ? members : std::min<int64_t>(members, 4);
  for (int64_t distance = 0; distance < reach; ++distance) {
    const int64_t owner = (member + distance) % members;
    std::atomic<int64_t>& unclaimed = shares_[owner].unclaimed;
    while (unclaimed.load(std::memory_order_relaxed) > 0) {
      const int64_t left = unclaimed.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      job_.call(job_.task, first_task(owner + 1) - left, member);
      ++finished;
    }
  }
  if (finished > 0) tasks_finished_.advance(finished);
}

void ThreadTeam::serve(int member) {
  for (uint32_t seen = 0;;) {
    jobs_started_.wait(seen + 1, wait_style_);
    seen = jobs_started_.value();
    if (is_dismissed_.load()) return;
    take_tasks(member);
  }
}

}  // namespace shardlm
