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

ThreadTeam::ThreadTeam(const CpuSettings& settings) : wait_style_(settings.wait_style) {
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
  job_ = {};
  jobs_started_.advance();
  for (std::thread& worker : workers_) {
    worker.join();
  }
}

void ThreadTeam::run(const Job& job) {
  if (job.count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < job.count; ++index) {
      job.call(job.task, index);
    }
    return;
  }
  const auto all_finished = static_cast<uint32_t>(shares_finished_.value() + workers_.size());
  job_ = job;
  next_task_.store(size(), std::memory_order_relaxed);
  jobs_started_.advance();
  take_tasks(0);
  shares_finished_.wait(all_finished, wait_style_);
}

void ThreadTeam::take_tasks(int64_t member) {
  const Job job = job_;
  for (int64_t index = member; index < job.count;
       index = next_task_.fetch_add(1, std::memory_order_relaxed)) {
    job.call(job.task, index);
  }
}

void ThreadTeam::serve(int64_t member) {
  for (uint32_t job_number = 1;; ++job_number) {
    jobs_started_.wait(job_number, wait_style_);
    if (job_.call == nullptr) return;
    take_tasks(member);
    shares_finished_.advance();
  }
}

}  // namespace shardlm
